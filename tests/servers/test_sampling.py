"""Sampled tokens follow the target's distribution, with a drafter that differs from it."""

from random import Random

import pytest
from scipy.stats import kstest, norm

from tests.servers.reference import NEAR_TIE, logits_along, random_prompts
from tests.servers.tiny_models import tiny_model

SAMPLES, LENGTH = 200, 7
FALSE_ALARM = 1e-5


def p_value(tiny, target, drafter, temperature, top_k=-1, samples=SAMPLES):
    """The smaller of two tests against the probabilities that transformers gives each token.

    The mass ranked above a token must be uniform, and the drafter's choice must come up no more
    often than the target's probabilities say.
    """
    prompts = random_prompts(samples, length=3)
    extra = {"ignore_eos": True, "top_k": top_k}
    reply = tiny.complete(prompts, LENGTH, extra, temperature=temperature)
    random, ranks, surplus, variance = Random(0), [], 0.0, 0.0
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        answer = choice.token_ids
        logits = logits_along(target, prompt, answer) / temperature
        if top_k > 0:
            logits[logits < logits.topk(top_k).values[:, -1:] - NEAR_TIE] = float("-inf")
        drafts = logits_along(drafter, prompt, answer).argmax(-1).tolist()
        for chances, token, draft in zip(logits.softmax(-1), answer, drafts, strict=True):
            own, drafted = float(chances[token]), float(chances[draft])
            assert own > 0
            ranks.append(float((chances * (chances > own)).sum()) + own * random.random())
            surplus += (token == draft) - drafted
            variance += drafted * (1 - drafted)
    return min(kstest(ranks, "uniform").pvalue, 2 * norm.sf(abs(surplus) / variance**0.5))


@pytest.fixture
def shallow_target(models):
    """The same function as `tiny`'s target, without the layers that only take time."""
    return tiny_model(models / "shallow")


def test_samples_follow_the_targets_distribution(tiny, shallow_target, tiny_drafter, kind):
    with tiny.speculating(kind, gamma=3):
        assert p_value(tiny, shallow_target, tiny_drafter, temperature=1) > FALSE_ALARM


@pytest.mark.extended
def test_top_k_samples_follow_it_too(tiny, shallow_target, tiny_drafter):
    with tiny.speculating("ordinary", gamma=3):
        assert p_value(tiny, shallow_target, tiny_drafter, temperature=1.5, top_k=3) > FALSE_ALARM


def test_the_test_fails_when_acceptance_is_biased(tiny, shallow_target, tiny_drafter):
    switch = tiny.command.home / "bias"
    switch.touch()
    try:
        with tiny.speculating("ordinary", gamma=3):
            assert (
                p_value(tiny, shallow_target, tiny_drafter, temperature=1, samples=60) < FALSE_ALARM
            )
    finally:
        switch.unlink()


def test_a_seed_gives_the_same_sample_with_and_without_drafts(tiny, kind):
    def ask(seed):
        reply = tiny.complete([5, 6, 7], 30, {"ignore_eos": True}, temperature=1, seed=seed)
        return reply.choices[0].token_ids

    switch = tiny.command.home / "seeds"
    switch.touch()
    try:
        expected = tiny.plainly(lambda: ask(7))
        assert ask(8) != expected
        with tiny.speculating(kind):
            assert ask(7) == expected
    finally:
        switch.unlink()
