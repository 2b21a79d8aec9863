"""A failing drafter costs speed and nothing else, and drafting costs its own users no answer."""

import os
import signal
import time

import pytest
import zmq

from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import Order, Release, Sync, Update
from tests.servers.harness import at_once, eventually, meanwhile, take, text_of
from tests.servers.reference import assert_greedy, random_prompts

PROMPT = random_prompts(1)[0]
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def expected(tiny, tiny_target):
    choice = tiny.complete(PROMPT, 200, ENDLESS).choices[0]
    assert_greedy(tiny_target, PROMPT, choice.token_ids)
    return choice.text


def test_a_frozen_drafter_opens_the_breaker_and_a_thawed_one_closes_it(tiny, expected, kind):
    tiny.await_ready()
    tiny.set(mode=kind)
    stream = tiny.complete(PROMPT, 200, ENDLESS, stream=True)
    text = take(stream, 5)
    with tiny.frozen_drafter():
        eventually(lambda: tiny.status().drafters[0].breaker != "closed", "the breaker opens")
        opened = tiny.status().totals.rounds["plain"]
        # The round whose miss opened it counts its wait only as it ends.
        eventually(lambda: tiny.status().totals.rounds["plain"] > opened, "that round ends")
        frozen = tiny.status()
        assert frozen.state == "degraded"
        eventually(
            lambda: tiny.status().totals.rounds["plain"] > frozen.totals.rounds["plain"] + 10,
            "plain rounds go on",
        )
        assert tiny.status().totals.seconds.wait < frozen.totals.seconds.wait + 1
    with tiny.speculating(kind):
        assert text + text_of(stream) == expected
        tiny.tokens(PROMPT, 30)


def stall_in_mid_step(tiny, seconds):
    """A request of its own keeps the drafter in a step, which it then times as that long."""
    with tiny.drafter.complete(PROMPT, 1000, ENDLESS, stream=True) as native:
        with tiny.complete(PROMPT, 4000, ENDLESS, stream=True) as stream:
            take(stream, 5)
            take(native, 1)
            with tiny.frozen_drafter():
                time.sleep(seconds)
        take(native, 1)
    tiny.await_ready()


def test_a_drafter_that_stalls_and_is_killed_costs_two_seconds_and_is_restarted(tiny, expected):
    tiny.await_ready()
    tiny.set(mode="ordinary")
    stall_in_mid_step(tiny, 4)
    stream = tiny.complete(PROMPT, 200, ENDLESS, stream=True)
    text = take(stream, 5)
    long_stream = tiny.complete(PROMPT, 4000, ENDLESS, stream=True)
    take(long_stream, 3)
    before = tiny.status()
    assert before.drafters[0].breaker == "closed"
    os.killpg(before.drafters[0].pid, signal.SIGKILL)
    assert text + text_of(stream) == expected
    eventually(lambda: tiny.status().drafters[0].breaker != "closed", "the breaker opens")
    out = tiny.status()
    assert out.state == "degraded"
    assert out.totals.breaker_trips > before.totals.breaker_trips
    assert out.totals.seconds.wait - before.totals.seconds.wait <= 2
    with tiny.slowed(0.3):
        tiny.await_ready(timeout_s=200)
    accepted = tiny.status().totals.accepted
    with long_stream:
        eventually(lambda: tiny.status().totals.accepted > accepted, "drafts are accepted again")
    after = tiny.status()
    assert after.drafters[0].pid != before.drafters[0].pid
    assert after.totals.resyncs > before.totals.resyncs
    tiny.await_empty_kv()


def test_a_drafter_does_without_an_eight_bit_copy_that_guesses_badly(tiny):
    assert "so drafts do without them" in tiny.command.logs("drafter")
    before = tiny.status().totals
    with tiny.speculating("ordinary", gamma=2):
        tiny.tokens(PROMPT, 60)
    after = tiny.status().totals
    assert after.accepted - before.accepted > 0.5 * (after.drafted - before.drafted)


def test_bad_frames_are_dropped_and_counted(tiny, expected):
    tiny.await_ready()
    drafter = tiny.status().drafters[0]
    message = wire.encode(Release([1]))[5:]
    bad = [
        bytes(range(200)),
        b"",
        wire.frame(bytes(wire.MAX_FRAME_BYTES)),
        wire.frame(message, version=wire.VERSION + 1),
        wire.frame(b"\x80\x04cos\nsystem\n."),  # a pickle
        wire.frame(b"\xdd\xff\xff\xff\xff"),  # claims four billion elements
    ]
    # Well formed, but from a stranger who has not shaken hands: it reaches no request.
    others = [
        Sync(1 << 40, [Update(n, 0, [1], 3) for n in range(999)], Order()),
        Release([*range(999)]),
    ]
    tiny.set(mode="ordinary")
    resyncs = tiny.status().totals.resyncs
    with tiny.speculating("ordinary"), zmq.Context.instance().socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(drafter.endpoint)
        stream = tiny.complete(PROMPT, 200, ENDLESS, stream=True)
        text = take(stream, 5)
        for frame in [*bad, *map(wire.encode, others)]:
            stranger.send(frame)
        assert text + text_of(stream) == expected
        counted = drafter.bad_frames + len(bad)
        eventually(lambda: tiny.status().drafters[0].bad_frames == counted, "they are counted")
    assert tiny.status().totals.resyncs == resyncs


def test_native_requests_advance_and_keep_their_answers_under_saturating_draft_load(tiny):
    prompts = random_prompts(4, seed=3)
    unshared = [tiny.drafter.tokens(prompt, 40) for prompt in prompts]
    tiny.drafter.flush_cache()

    def saturate():
        answers = at_once(lambda prompt: tiny.tokens(prompt, 100), random_prompts(16))
        assert {len(answer) for answer in answers} == {100}

    with tiny.speculating("ordinary", gamma=8), meanwhile(saturate):
        eventually(lambda: tiny.status().drafters[0].requests >= 12, "it drafts for many")
        shared = at_once(lambda prompt: tiny.drafter.tokens(prompt, 40), prompts)
        # Now, because the load may take longer to drain than a rate is remembered.
        eventually(lambda: tiny.status().drafters[0].native.tokens_per_s, "they are counted", 5)
    assert shared == unshared
