"""KV pools too small for the batch, under the overlap scheduler."""

import pytest

from tests.servers.harness import ONE_CORE_EACH, at_once, deployment, eventually, take, text_of
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import DRAFTER_NOISE, VOCABULARY, tiny_model

pytestmark = pytest.mark.extended

MAX_GAMMA = 8


@pytest.fixture(scope="module")
def target(models):
    """Its table is longer than the drafter's."""
    return tiny_model(models / "cramped", "qwen3", vocabulary=VOCABULARY + 64)


@pytest.fixture(scope="module")
def cramped(models, target):
    drafter = tiny_model(models / "cramped-drafter", "qwen3", noise=DRAFTER_NOISE)
    pair = ["--target", target, "--draft", drafter, "--draft-kv-share", 0.9, "--overlap"]
    optimistic = "--max-total-tokens 600 --schedule-conservativeness 0.01"
    pools = ["--target-args", optimistic, "--draft-args", "--max-total-tokens 900"]
    with deployment(*pair, "--max-gamma", MAX_GAMMA, *pools, *ONE_CORE_EACH) as running:
        yield running


@pytest.mark.parametrize("extra", [{}, {"frequency_penalty": 2.0, "repetition_penalty": 1.5}])
def test_retracted_requests_finish_with_the_right_text(cramped, target, extra):
    def ask(prompt):
        # Without ignore_eos, for which SGLang would set the whole answer's memory aside.
        return cramped.complete(prompt, 90, extra).choices[0].token_ids

    prompts = random_prompts(9)
    alone = cramped.plainly(lambda: at_once(ask, prompts, most=3))
    if not extra:
        assert_greedy(target, prompts[0], alone[0])
    retractions = cramped.status().totals.retractions
    for kind in ("parallel", "ordinary"):
        with cramped.speculating(kind):
            assert at_once(ask, prompts) == alone, kind
        cramped.await_empty_kv()
    assert cramped.status().totals.retractions > retractions


def test_an_id_past_the_drafters_table_never_reaches_it(cramped, kind):
    prompt = [VOCABULARY + 9, *random_prompts(1, 60)[0]]
    expected = cramped.plainly(lambda: cramped.tokens(prompt, 60))
    with cramped.speculating(kind):
        assert cramped.tokens(prompt, 60) == expected


def test_draft_kv_gives_way_to_a_native_request(cramped):
    native_prompt, prompt = random_prompts(1, 700, seed=1)[0], random_prompts(1, 250)[0]
    native = cramped.drafter.tokens(native_prompt, 20)
    expected = cramped.plainly(lambda: cramped.complete(prompt, 300, {"ignore_eos": True}))
    cramped.drafter.flush_cache()
    refusals = cramped.status().totals.refusals
    with cramped.speculating("ordinary"):
        stream = cramped.complete(prompt, 300, {"ignore_eos": True}, stream=True)
        text = take(stream, 10)
        with cramped.slowed(0.1):
            assert cramped.drafter.tokens(native_prompt, 20) == native
        text += text_of(stream)
    assert text == expected.choices[0].text
    eventually(lambda: cramped.status().totals.refusals > refusals, "it says so")
