"""SGLang's Triton attention under the interpreter, on both servers, with overlap and pages."""

import json

import pytest

from spectre_runtime.errors import UsageError
from tests.servers.harness import ONE_CORE_EACH, at_once, deployment, side_by_side
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import tiny_pair

PROMPTS = random_prompts(3, length=5)


@pytest.fixture(scope="module")
def triton(models):
    # The interpreter's time grows with the heads.
    target, drafter = tiny_pair(models / "qwen3", "qwen3", heads=2)
    pair = ["--target", target, "--draft", drafter, "--overlap", "--max-gamma", 4, "--gamma", 3]
    backend = "--attention-backend triton --page-size 4 --max-running-requests 8"
    servers = ["--target-args", backend, "--draft-args", backend]
    with deployment(*pair, *servers, *ONE_CORE_EACH, probe=["passes"], TRITON_INTERPRET="1") as up:
        yield up


@pytest.fixture(scope="module")
def expected(triton):
    answers = triton.plainly(lambda: at_once(lambda p: triton.tokens(p, 9), PROMPTS[:2]))
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        assert_greedy(triton.model, prompt, answer)
    return answers


@pytest.mark.parametrize(("mode", "gamma"), [("parallel", 2), ("ordinary", 4), ("serial", 3)])
def test_tokens_equal_plain_decoding(triton, expected, mode, gamma):
    with triton.speculating(mode, gamma=gamma):
        assert at_once(lambda prompt: triton.tokens(prompt, 9), PROMPTS[:2]) == expected
    triton.await_empty_kv()


def test_rollbacks_leave_the_drafters_own_answers_unchanged(triton, expected):
    alone = triton.drafter.tokens(PROMPTS[2], 6)
    triton.drafter.flush_cache()
    rollbacks = triton.status().totals.rollbacks
    jobs = [
        lambda: triton.tokens(PROMPTS[0], 9),
        lambda: triton.drafter.tokens(PROMPTS[2], 6),
    ]
    with triton.speculating("ordinary", gamma=3):
        assert side_by_side(*jobs) == [expected[0], alone]
    assert triton.status().totals.rollbacks > rollbacks
    assert triton.drafter.tokens(PROMPTS[2], 6) == alone  # now from its prefix cache


def test_rounds_match_what_graph_capture_would_record(triton, expected):
    lines = (triton.command.home / "passes").read_text().splitlines()
    passes = [json.loads(line) for line in lines]
    assert {seen["width"] for seen in passes} == {1, 2, 3, 4}
    for seen in passes:
        assert seen["real"] == seen["captured"] == seen["warm_up"]
        assert seen["real"]["width"] == [seen["width"]] * 2
        assert not seen["real"]["has_mask"]
        assert seen["backend_width"] == seen["width"]


def test_a_width_without_a_backend_is_refused(triton):
    with pytest.raises(UsageError, match="out of range"):
        triton.set(gamma=5)
