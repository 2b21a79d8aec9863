"""In a pool too small for its load, speculation serves all that plain SGLang does."""

from contextlib import contextmanager

import pytest

from tests.servers.harness import (
    ONE_CORE_EACH,
    at_once,
    deployment,
    model_accepted,
    plain_server,
    started_together,
)
from tests.servers.reference import random_prompts
from tests.servers.tiny_families import family_pair
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

pytestmark = pytest.mark.extended

POOL = "--max-total-tokens 1200 --context-length 2048"
LONG = {"max_position_embeddings": 2048}


def prompts(count, length, seed=0):
    return [each[:length] for each in random_prompts(count, length, seed, below=SHORT_VOCABULARY)]


def generate(server, input_ids, tokens, fields=None, **sampling):
    """Several prompts in one request arrive together."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, **sampling}
    body = {"input_ids": input_ids, "sampling_params": sampling} | (fields or {})
    return server.http.post("/generate", json=body).raise_for_status().json()


def total(replies, figure):
    return sum(reply["meta_info"][figure] for reply in replies)


@contextmanager
def beside_plain_sglang(pair, flags, overlap):
    line = ["--target", pair[0], "--draft", pair[1], *ONE_CORE_EACH, "--target-args", flags]
    ours = deployment(*line, *["--overlap"] * overlap, lookup=True)
    plain = plain_server(str(pair[0]), target_args=flags, overlap=overlap, target_cpus="0")
    with started_together(ours, plain) as both:
        yield both


@pytest.fixture(scope="module")
def dense(models):
    pair = tiny_pair(models / "capacity", vocabulary=SHORT_VOCABULARY, context=2048)
    with beside_plain_sglang(pair, POOL, overlap=False) as both:
        yield both


@pytest.fixture(scope="module")
def windowed(models):
    pair = family_pair(models / "capacity", "gpt_oss", **LONG)
    flags = f"{POOL} --page-size 4 --swa-full-tokens-ratio 0.2"
    with beside_plain_sglang(pair, flags, overlap=True) as both:
        yield both


@pytest.fixture(scope="module")
def with_sessions(models):
    pair = family_pair(models / "capacity", "gemma4_text", **LONG)
    flags = f"{POOL} --swa-full-tokens-ratio 0.25 --enable-streaming-session"
    with beside_plain_sglang(pair, flags, overlap=True) as both:
        yield both


@pytest.fixture(params=["off", "auto", "serial"])
def compare(request):
    """Gives what `load` returns on each server. `serial` drafts whenever there is room."""

    def on_both(servers, load):
        ours, plain = servers
        ours.set(mode=request.param, gamma=6)
        before = model_accepted(ours.status().totals)
        for server in servers:
            server.flush_cache()
        results = load(ours), load(plain)
        assert request.param != "serial" or model_accepted(ours.status().totals) > before
        ours.await_empty_kv()
        return results

    return on_both


def test_a_batch_that_just_fits_is_not_retracted(dense, compare):
    ours, plain = compare(dense, lambda server: generate(server, prompts(36, 10), 22))
    assert [r["output_ids"] for r in ours] == [r["output_ids"] for r in plain]
    assert total(ours, "num_retractions") == total(plain, "num_retractions") == 0


def test_an_answer_may_fill_the_pool(dense, compare):
    (prompt,) = prompts(1, 1130)
    ours, plain = compare(dense, lambda server: generate(server, prompt, 200, ignore_eos=True))
    assert ours["output_ids"] == plain["output_ids"]
    assert len(ours["output_ids"]) == 68


def test_drafts_evict_no_prefix_that_plain_decoding_keeps(dense, compare):
    def load(server):
        generate(server, earlier := prompts(8, 100, seed=1), 2, ignore_eos=True)
        generate(server, prompts(12, 10), 20, ignore_eos=True)
        return total(generate(server, earlier, 1), "cached_tokens")

    ours, plain = compare(dense, load)
    assert ours == plain == 8 * 99


def test_a_full_window_pool_retracts_no_more(windowed, compare):
    ours, plain = compare(windowed, lambda s: generate(s, prompts(8, 30), 60, ignore_eos=True))
    assert [r["output_ids"] for r in ours] == [r["output_ids"] for r in plain]
    assert total(ours, "num_retractions") <= total(plain, "num_retractions") > 0


def test_streaming_sessions_all_finish(with_sessions, compare):
    def converse(server, seed):
        opening = {"capacity_of_str_len": 1000, "streaming": True}
        session = {"id": server.http.post("/open_session", json=opening).json()}
        fields = {"session_params": session}
        turns = [generate(server, p, 10, fields, ignore_eos=True) for p in prompts(5, 8, seed)]
        server.http.post("/close_session", json={"session_id": session["id"]})
        return [(turn["output_ids"], turn["meta_info"]["cached_tokens"]) for turn in turns]

    ours, plain = compare(with_sessions, lambda s: at_once(lambda n: converse(s, n), range(3)))
    assert ours == plain
