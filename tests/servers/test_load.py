"""Many requests, aborted ones, and flushed caches."""

import json
import os
import subprocess
import sys

import pytest

from tests.servers.harness import at_once, take, token_ids_of
from tests.servers.reference import assert_greedy, random_prompts


@pytest.mark.extended
def test_a_hundred_requests_run_at_once(tiny):
    prompts = random_prompts(100)

    def ask():
        reply = tiny.complete(prompts, 24, {"ignore_eos": True})
        return [choice.token_ids for choice in reply.choices]

    expected = tiny.plainly(ask)
    for kind in ("parallel", "ordinary"):
        first = tiny.status().recent_rounds[-1].number
        with tiny.speculating(kind, gamma=3):
            assert ask() == expected, kind
        assert max(done.batch for done in tiny.status().recent_rounds if done.number > first) == 100


def test_aborted_streams_leave_no_kv_behind(tiny, kind):
    def abandon(prompt):
        with tiny.complete(prompt, 1000, {"ignore_eos": True}, stream=True) as stream:
            take(stream, 3)

    with tiny.speculating(kind):
        at_once(abandon, random_prompts(60, length=4), most=25)
    tiny.await_empty_kv()


def test_flushing_either_cache_in_mid_stream_changes_nothing(tiny, tiny_target, kind):
    prompt = random_prompts(1)[0]
    resyncs = tiny.status().totals.resyncs
    tiny.flush_cache()
    with tiny.speculating(kind):
        stream = tiny.token_stream(prompt, 150)
        chunks = [next(stream) for _ in range(3)]
        tiny.drafter.flush_cache()
        chunks += stream
    assert_greedy(tiny_target, prompt, token_ids_of(chunks))
    assert tiny.status().totals.resyncs > resyncs


@pytest.mark.extended
def test_sglangs_own_benchmark_runs_unchanged(tiny, tiny_target, tmp_path):
    report = tmp_path / "report.jsonl"
    options = {
        "--backend": "sglang-oai",
        "--base-url": tiny.url,
        "--tokenizer": tiny_target,
        "--dataset-name": "random-ids",
        "--num-prompts": 24,
        "--random-input-len": 48,
        "--random-output-len": 24,
        "--random-range-ratio": 1,
        "--output-file": report,
    }
    arguments = [str(part) for option in options.items() for part in option]
    with tiny.speculating("hybrid"):
        subprocess.run(
            [sys.executable, "-m", "sglang.bench_serving", *arguments],
            check=True,
            timeout=200,
            env=os.environ | {"no_proxy": "127.0.0.1"},
        )
    assert json.loads(report.read_text())["completed"] == 24
