"""Both ends of the protocol, joined in memory through a link that misbehaves."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation.language import MadeUpDrafter, plain_answer
from benchmarks.simulation.network import Drafter, Faults, Network
from benchmarks.simulation.overlap import HostCosts, OverlappedTarget
from benchmarks.simulation.target import Target
from spectre_runtime.control.tuning import MODES, Tuning
from spectre_runtime.protocol.drafter_end import TARGET_EXPIRY_S
from spectre_runtime.protocol.pace import LONGEST_WAIT_S

chance = st.sampled_from([0.0, 0.05, 0.3, 0.9])
faults = st.builds(Faults, drop=chance, repeat=chance, corrupt=chance, delay=chance)


def pair(mode="ordinary", drafters=1, seed=0, agreement=0.8, burst=1, context=1 << 16):
    models = [MadeUpDrafter(agreement, lambda *_: 0.002, burst) for _ in range(drafters)]
    ends = [Drafter(model, context=context, express=burst > 1) for model in models]
    network = Network(ends, 1e-4, seed)
    if burst > 1:
        return OverlappedTarget(network, lambda *_: 0.03, Tuning(mode=mode), HostCosts())
    return Target(network, lambda *_: 0.03, Tuning(mode=mode), ragged=seed % 2 == 0)


def drain(target):
    while target.running:
        target.round()


def accepted_of_a_new_request(target):
    before = target.totals.accepted
    target.admit(10, 40)
    drain(target)
    return target.totals.accepted - before


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(faults, st.integers(0, 1 << 16), st.integers(1, 2), st.sampled_from([1, 4]))
def test_answers_hold_speculation_resumes_and_no_state_is_left(faults, seed, drafters, burst):
    random = Random(seed)
    target = pair(
        random.choice(["ordinary", "serial"]), drafters, seed=seed, burst=burst, context=120
    )
    network = target.network
    network.faults = faults
    for _ in range(70):
        roll = random.random()
        if roll < 0.15 or not target.running:
            target.admit(random.randrange(3, 100), random.randrange(2, 60))
        elif roll < 0.18:
            target.abort(random.choice(target.running))
        elif roll < 0.20:
            random.choice(network.drafters).restart()
        elif roll < 0.22:
            random.choice(network.drafters).end.shed()
        elif roll < 0.30:
            target.conductor.tuning = Tuning(mode=random.choice(MODES), gamma=random.choice([2, 4]))
        else:
            started = network.clock
            target.round()
            assert network.clock - started < 2 * LONGEST_WAIT_S + 1
    drain(target)

    network.faults = Faults()
    target.conductor.tuning = Tuning(mode="ordinary")
    target.idle(3)
    assert accepted_of_a_new_request(target) >= 15
    for request in target.finished:
        # Under overlap a request may be in one more round, whose tokens SGLang drops.
        answer = request.tokens[request.prompt : request.limit if burst > 1 else None]
        expected = plain_answer(request.tokens[: request.prompt], request.limit - request.prompt)
        assert answer == expected

    target.idle(2)
    assert not any(end.requests for end in target.conductor.drafters.ends)
    for drafter in network.drafters:
        assert not drafter.model.sequences
        assert not any(peer.streams for peer in drafter.end.peers.values())


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid", "auto"])
def test_a_request_in_flight_speculates_again_once_the_link_heals(mode):
    target = pair(mode)
    target.admit(10, 100_000)
    target.network.faults = Faults(drop=1)
    for _ in range(100):
        target.round()
    (end,) = target.conductor.drafters.ends
    assert end.breaker.state != "closed"
    assert target.totals.accepted == 0
    target.network.faults = Faults()
    for _ in range(150):
        target.round()
    assert target.totals.accepted > 50


def test_rounds_wait_for_nothing_while_the_breaker_is_open():
    target = pair()
    target.admit(10, 100_000)
    target.round()
    target.network.faults = Faults(drop=1)
    while target.totals.breaker_trips == 0:
        target.round()
    assert target.totals.missed_replies == 3
    waited, plain = target.totals.seconds.wait, target.totals.rounds["plain"]
    for _ in range(300):
        target.round()
    assert (target.totals.seconds.wait, target.totals.rounds["plain"]) == (waited, plain + 300)


def test_a_stale_reply_does_not_close_the_breaker():
    target = pair()
    target.admit(10, 100_000)
    target.round()
    target.network.drafters[0].model.seconds = lambda *_: 0.5
    target.network.faults = Faults(delay=1, longest_delay=60)
    for _ in range(2000):
        target.round()
    assert target.totals.stale_replies > 0
    assert target.totals.breaker_trips == 1
    assert target.conductor.drafters.ends[0].breaker.state != "closed"


def test_a_perfect_drafter_fills_every_round():
    target = pair("parallel", agreement=0.999999)
    target.admit(10, 401)
    drain(target)
    assert target.totals.accepted == target.totals.drafted >= 297


def test_requests_are_spread_over_drafters_and_stay_there():
    target = pair(drafters=2)
    for _ in range(6):
        target.admit(10, 1000)
    homes = [set(end.requests) for end in target.conductor.drafters.ends]
    assert [len(home) for home in homes] == [3, 3]
    for _ in range(30):
        target.round()
    assert [set(end.requests) for end in target.conductor.drafters.ends] == homes


def test_a_long_prompt_is_read_while_the_target_goes_on():
    target = pair()
    target.network.drafters[0].model.seconds = lambda tokens, _: 0.002 + 1e-5 * tokens
    target.conductor.tuning = Tuning(mode="ordinary", compression="off")
    target.admit(40_000, 60)
    drain(target)
    assert target.totals.missed_replies == 0
    assert target.totals.accepted > 0
    assert target.totals.seconds.wait < target.totals.seconds.draft_prefill


def test_on_a_shared_device_a_long_prompt_is_read_only_while_the_target_waits():
    model = MadeUpDrafter(0.8, lambda tokens, _: 0.002 + 1e-5 * tokens)
    network = Network([Drafter(model, shared=True)], 1e-4)
    target = Target(network, lambda *_: 0.03, Tuning(mode="serial", compression="off"))
    target.admit(40_000, 60)
    drain(target)
    assert target.totals.missed_replies == 0
    assert target.totals.accepted > 0
    assert target.totals.seconds.wait >= model.busy > 0.4


def test_a_batch_that_catches_up_after_a_few_plain_rounds_is_waited_for():
    target = pair("serial")
    target.network.drafters[0].model.seconds = lambda tokens, _: 0.002 + 0.002 * tokens
    for _ in range(12):
        target.admit(10, 1000, prefill_s=0.1)
    for mode, rounds in (("serial", 3), ("off", 25), ("serial", 1)):
        target.conductor.tuning = Tuning(mode=mode, gamma=2)
        for _ in range(rounds):
            target.round()
    assert target.totals.missed_replies == 0


def test_a_vanished_targets_state_expires():
    target = pair()
    target.admit(10, 1000)
    target.round()
    drafter = target.network.drafters[0]
    drafter.end.expire(drafter.clock + TARGET_EXPIRY_S - 1)
    assert drafter.model.sequences
    drafter.end.expire(drafter.clock + TARGET_EXPIRY_S + 1)
    assert not drafter.model.sequences
    assert not drafter.end.peers
