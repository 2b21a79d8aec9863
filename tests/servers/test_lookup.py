"""Lookup drafts on a real target. A tiny model's answers are random, so only a repeat matches."""

import json

import pytest

from tests.servers.harness import at_once, deployment
from tests.servers.reference import assert_greedy, random_prompts

PROMPTS = random_prompts(4, seed=16)


@pytest.fixture
def looking_up(tiny):
    tiny.await_ready()
    tiny.flush_cache()
    tiny.set(mode="auto", lookup=True)
    return tiny


@pytest.fixture
def alone(looking_up):
    """With the drafter out, every draft is lookup's."""
    looking_up.client.detach(link := looking_up.status().endpoints[0])
    yield looking_up
    looking_up.client.attach(link)


def test_an_earlier_answer_serves_its_own_tenant_until_a_flush(alone, tiny_target):
    def ask(**tenant):
        """The answer, and lookup's accepted drafts in it."""
        before = alone.status().totals.sources["lookup"].accepted
        answer = alone.tokens(PROMPTS[0], 40, **tenant)
        return answer, alone.status().totals.sources["lookup"].accepted - before

    answer, by_chance = ask(cache_salt="a")
    again, same_tenant = ask(cache_salt="a")
    _, other_salt = ask(cache_salt="b")
    _, other_key = ask(cache_salt="a", extra_key="k")
    alone.flush_cache()
    _, flushed = ask(cache_salt="a")
    assert_greedy(tiny_target, PROMPTS[0], answer)
    assert again == answer
    assert same_tenant > 20
    assert max(by_chance, other_salt, other_key, flushed) < 10


def guess_at(server, secret, guess, **salt):
    """What a second client sees of a stream that it forces to a guess at the first's answer."""

    def stream(prompt, text):
        sampling = {"regex": text, "temperature": 0, "max_new_tokens": 40}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True} | salt
        lines = server.http.post("/generate", json=body).text.split("\n\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    server.flush_cache()
    stream(PROMPTS[0], secret)
    with server.slowed(0.05):  # or chunks may be joined on their way
        chunks = stream(PROMPTS[1], guess)
    meta = chunks[-1]["meta_info"]
    assert chunks[-1]["text"] == guess
    steady = {k: v for k, v in meta.items() if k.startswith("spec_") or k.endswith("_tokens")}
    return [chunk["text"] for chunk in chunks], steady


# No digit repeats, so a request's own text gives lookup nothing.
GUESS, OTHER_SECRET = "7302958146", "5084617293"


def test_a_right_guess_at_another_clients_answer_looks_like_a_wrong_one(alone):
    right, wrong = (guess_at(alone, secret, GUESS) for secret in (GUESS, OTHER_SECRET))
    with_a_shared_salt = guess_at(alone, GUESS, GUESS, cache_salt="shared")
    assert right == wrong
    assert len(with_a_shared_salt[0]) < len(wrong[0])


@pytest.mark.extended
def test_clients_that_trust_each_other_may_share_their_answers(tiny_target):
    flags = ["--target", tiny_target, "--no-draft", "--device", "cpu", "--lookup-across-clients"]
    with deployment(*flags, lookup=True) as up:
        right, wrong = (guess_at(up, secret, GUESS)[0] for secret in (GUESS, OTHER_SECRET))
        assert len(right) < len(wrong)


@pytest.mark.parametrize("mode", ["auto", "serial", "parallel"])
def test_both_sources_draft_for_one_batch(looking_up, tiny_target, mode):
    def ask(prompt):
        return looking_up.tokens(prompt, 60, cache_salt="one client")

    looking_up.set(mode=mode, gamma=6)
    at_once(ask, PROMPTS[:2])
    before = looking_up.status().totals.sources
    answers = at_once(ask, PROMPTS)
    after = looking_up.status().totals.sources
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy(tiny_target, prompt, answer)
    assert after["lookup"].accepted > before["lookup"].accepted
    assert mode == "auto" or after["model"].accepted > before["model"].accepted
