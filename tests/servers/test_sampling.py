"""Sampled tokens follow the target's distribution, and a drafter's drafts follow the sample.

test_heads.py has the same for heads and lookup.
"""

from functools import partial

import pytest

from tests.servers.distribution import FALSE_ALARM, overrated_by, p_value, samples, switched_on
from tests.servers.reference import logits_along, random_prompts
from tests.servers.tiny_models import tiny_model


@pytest.fixture
def fit(tiny, models, tiny_drafter):
    """The p-value of the server's samples."""
    target = tiny_model(models / "shallow")  # `tiny`'s, without the layers that only take time

    def measure(count, temperature=1, **top_k):
        overrated = overrated_by(partial(logits_along, tiny_drafter), temperature)
        prompts = random_prompts(count, length=3)
        answers = samples(tiny, prompts, 28, temperature, **top_k)
        return p_value(target, prompts, answers, overrated, temperature, **top_k)

    return measure


def test_samples_follow_the_targets_distribution(tiny, fit, kind):
    with tiny.speculating(kind, gamma=3):
        assert fit(40) > FALSE_ALARM


@pytest.mark.extended
def test_top_k_samples_follow_it_too(tiny, fit):
    with tiny.speculating("ordinary", gamma=3):
        assert fit(50, temperature=1.5, top_k=3) > FALSE_ALARM


def test_the_test_fails_when_acceptance_is_biased(tiny, fit):
    with switched_on(tiny, "bias"), tiny.speculating("ordinary", gamma=3):
        assert fit(40) < FALSE_ALARM


@pytest.mark.parametrize("mode", ["parallel", "ordinary", "serial"])
def test_drafts_have_no_say_in_a_sample(tiny, mode):
    """So no choice of rounds or drafts can bias it, though confidences depend on the noise."""

    def ask():
        return samples(tiny, random_prompts(2), 16, temperature=2, top_p=0.9)

    expected = tiny.plainly(ask)
    with tiny.speculating(mode):
        assert ask() == expected


@pytest.mark.parametrize(("length", "compression"), [(12, "off"), (1100, "on")])
def test_drafts_follow_the_sample(tiny, length, compression):
    """At this temperature no token is likely, so only shared noise can make the two agree."""
    before = tiny.status().totals
    with tiny.speculating("ordinary", gamma=3, compression=compression):
        samples(tiny, random_prompts(1, length), 40, temperature=50, top_p=0.95)
    after = tiny.status().totals
    assert after.accepted - before.accepted > 0.4 * (after.drafted - before.drafted)


def test_a_clients_seed_does_not_choose_the_noise(tiny):
    with tiny.speculating("ordinary"):
        reply = tiny.complete([[5, 6, 7]] * 2, 12, {"ignore_eos": True}, temperature=3, seed=7, n=2)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4


def test_a_seed_gives_the_same_sample_with_and_without_drafts(tiny, kind):
    def ask(seed):
        reply = tiny.complete([5, 6, 7], 30, {"ignore_eos": True}, temperature=1, seed=seed)
        return reply.choices[0].token_ids

    with switched_on(tiny, "seeds"):
        expected = tiny.plainly(lambda: ask(7))
        assert ask(8) != expected
        with tiny.speculating(kind):
            assert ask(7) == expected
