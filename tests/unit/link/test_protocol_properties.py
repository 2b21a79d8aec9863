"""Both ends of the protocol, joined in memory through a link that misbehaves."""

from math import inf, nan
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation.language import MadeUpDrafter, Memory, plain_answer
from benchmarks.simulation.network import Drafter, Faults, Network
from benchmarks.simulation.overlap import HostCosts, OverlappedTarget
from benchmarks.simulation.target import Target
from spectre_runtime.link.protocol.drafter_end import TARGET_EXPIRY_S
from spectre_runtime.tuning import MODES, Tuning

BOUND_S = 2.0  # as docs/speculation.md promises
SPECULATING = [mode for mode in MODES if mode != "off"]
FALSE_SECONDS = [None, 3600.0, 4.0, 0.1, 1e-9, 0.0, -1.0, nan, inf]

chance = st.sampled_from([0.0, 0.05, 0.3, 0.9])
faults = st.builds(Faults, drop=chance, repeat=chance, corrupt=chance, delay=chance)


def pair(
    mode="ordinary",
    drafters=1,
    seed=0,
    agreement=0.8,
    burst=1,
    context=1 << 16,
    shared=False,
    **breaker,
):
    models = [MadeUpDrafter(agreement, lambda *_: 0.002, burst) for _ in range(drafters)]
    ends = [Drafter(model, shared, context, express=burst > 1) for model in models]
    network = Network(ends, 1e-4, seed)
    if burst > 1:
        return OverlappedTarget(network, lambda *_: 0.03, Tuning(mode=mode), HostCosts(), **breaker)
    return Target(network, lambda *_: 0.03, Tuning(mode=mode), ragged=seed % 2 == 0, **breaker)


def drain(target):
    while target.running:
        target.round()


def accepted_of_a_new_request(target):
    before = target.totals.accepted
    target.admit(10, 40)
    drain(target)
    return target.totals.accepted - before


@pytest.mark.slow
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
            target.rounds.tuning = Tuning(mode=random.choice(MODES), gamma=random.choice([2, 4]))
        else:
            started = network.clock
            target.round()
            assert network.clock - started < BOUND_S
    drain(target)

    network.faults = Faults()
    target.rounds.tuning = Tuning(mode="ordinary")
    target.idle(3)
    assert accepted_of_a_new_request(target) >= 15
    for request in target.finished:
        # Under overlap a request may be in one more round, whose tokens SGLang drops.
        answer = request.tokens[request.prompt_len : request.max_len if burst > 1 else None]
        expected = plain_answer(
            request.tokens[: request.prompt_len], request.max_len - request.prompt_len
        )
        assert answer == expected

    target.idle(2)
    assert not any(end.requests for end in target.rounds.drafters.ends)
    for drafter in network.drafters:
        assert not drafter.model.sequences
        assert not any(peer.streams for peer in drafter.end.peers.values())


def run_for(target, seconds):
    """Returns the part of that time in which the target's device stood still."""
    started, rounds = target.network.clock, 0
    while target.network.clock < started + seconds:
        target.round()
        rounds += 1
    return max(0.0, target.network.clock - started - 0.03 * rounds)


def fail(drafter, how):
    if how == "silent link":
        drafter.is_cut_off = True
    elif how == "no drafts":
        drafter.withholds_drafts = True
    else:
        drafter.frozen_until = inf


def recover(drafter, how, now):
    drafter.frozen_until, drafter.withholds_drafts, drafter.is_cut_off = now, False, False
    if how == "dies":
        drafter.inbox.clear()
        drafter.restart()


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=["generate"])
@given(st.integers(0, 1 << 32))
def test_failed_drafters_hold_a_stream_up_for_two_seconds_in_all(seed):
    random = Random(seed)
    target = pair(
        random.choice(SPECULATING),
        drafters=random.choice([1, 1, 3]),
        seed=seed,
        burst=random.choice([1, 4]),
        shared=random.random() < 0.3,
        breaker_misses=random.choice([1, 3, 1000]),
        breaker_rounds=random.choice([1, 32]),
    )
    network = target.network
    streams = [target.admit(10, 100_000) for _ in network.drafters]
    held_up = 0.0
    for _ in range(4):
        for drafter in network.drafters:
            drafter.false_seconds = random.choice(FALSE_SECONDS)
        target.admit(random.randrange(3, 300), 20)
        run_for(target, 0.7)
        hows = random.choices(["dies", "freezes", "silent link", "no drafts"], k=len(streams))
        for drafter, how in zip(network.drafters, hows, strict=True):
            fail(drafter, how)
        held_up += run_for(target, random.uniform(2.5, 5))
        for drafter, how in zip(network.drafters, hows, strict=True):
            recover(drafter, how, network.clock)
    assert held_up <= BOUND_S

    for stream in streams:
        target.abort(stream)
        assert stream.tokens[10:] == plain_answer(stream.tokens[:10], len(stream.tokens) - 10)
    drain(target)
    for drafter in network.drafters:
        drafter.false_seconds = None
    target.rounds.tuning = Tuning(mode="serial")
    target.idle(8)
    assert accepted_of_a_new_request(target) >= 10


@pytest.mark.parametrize("mode", ["serial", "ordinary"])
def test_a_stall_does_not_teach_the_target_to_wait(mode):
    target = pair(mode)
    (drafter,), (end,) = target.network.drafters, target.rounds.drafters.ends
    target.admit(10, 100_000)
    drafter.false_seconds = 4.0  # as it measures a step in which it was stopped
    run_for(target, 1)
    drafter.frozen_until = inf
    assert 0 < run_for(target, 5) <= BOUND_S
    assert end.breaker.state != "closed"


def test_a_request_that_cannot_speculate_has_the_same_bound():
    target = pair("serial")
    (drafter,), rounds = target.network.drafters, target.rounds
    drafter.false_seconds, prepare, held_up = 4.0, rounds.prepare, 0.0

    def beside_an_undrafted_request(batch, max_width):
        planned = prepare([*batch, None], max_width)
        planned.rows = batch
        del planned.drafts[-1]
        return planned

    rounds.prepare = beside_an_undrafted_request
    for _ in range(4):
        request = target.admit(10, 100_000)
        run_for(target, 1)
        fail(drafter, "freezes")
        held_up += run_for(target, 3)
        recover(drafter, "freezes", target.network.clock)
        target.abort(request)
        target.idle(2)
    assert 1 < held_up <= BOUND_S


def test_replies_that_are_merely_late_do_not_use_the_bound_up():
    target = pair("serial")
    target.admit(10, 100_000)
    for _ in range(60):
        run_for(target, 1)
        (end,) = target.rounds.drafters.ends
        late = 0.01 + end.latency.allowance(3, 1, 0, 0.0)
        target.network.drafters[0].frozen_until = target.network.clock + late
    assert target.totals.missed_replies == 59
    assert target.totals.rounds["serial"] == sum(target.totals.rounds.values())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("step_s", "token_s"), [(0.02, 0.01), (0.2, 0.0001)])
def test_a_slow_drafter_is_asked_for_what_fits_into_a_wait(shared, step_s, token_s):
    model = MadeUpDrafter(0.8, lambda tokens, _: step_s + token_s * tokens)
    network = Network([Drafter(model, shared)], 1e-4)
    target = Target(network, lambda *_: 0.3, Tuning(mode="serial", gamma=8, compression="off"))
    target.admit(10, 10)  # as the warm-up does
    drain(target)
    before = target.totals.missed_replies, target.totals.accepted
    target.admit(600, 100)
    drain(target)
    assert target.totals.missed_replies == before[0]
    assert target.totals.accepted > before[1] + 25
    assert target.rounds.drafters.budget.lost == 0


def test_a_silent_connection_is_replaced_and_the_drafter_keeps_one_peer():
    target = pair()
    (drafter,) = target.network.drafters
    target.admit(10, 100_000)
    run_for(target, 1)
    drafter.is_cut_off = True
    run_for(target, 1)
    accepted = target.totals.accepted
    run_for(target, 14)
    assert target.totals.accepted > accepted
    assert (len(drafter.end.peers), len(drafter.model.sequences)) == (1, 1)


@pytest.mark.parametrize("mode", SPECULATING)
def test_a_request_in_flight_speculates_again_once_the_link_heals(mode):
    target = pair(mode)
    target.admit(10, 100_000)
    target.network.faults = Faults(drop=1)
    for _ in range(100):
        target.round()
    (end,) = target.rounds.drafters.ends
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
    assert target.rounds.drafters.ends[0].breaker.state != "closed"


@pytest.mark.parametrize("burst", [1, 4])
@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "auto"])
def test_a_drafter_with_few_checkpoints_is_never_rolled_back_past_them(mode, burst, monkeypatch):
    monkeypatch.setattr(MadeUpDrafter, "max_guesses", 3)
    target, depths = pair(mode, burst=burst), []
    model = target.network.drafters[0].model

    def noting(go_back):
        return lambda cache, length: (depths.append(cache.length - length), go_back(cache, length))[
            1
        ]

    model.truncate, fork = noting(model.truncate), model.fork
    model.open, model.fork = (lambda _: fork(Memory(), 0)), noting(fork)
    target.rounds.tuning = Tuning(mode=mode, gamma=8)
    for _ in range(3):
        target.admit(10, 120)
    drain(target)
    # After an express round the model is told of a rollback once more, past its new drafts.
    assert max(depths) == model.max_guesses - 1 + bool(target.totals.express_rounds)
    assert target.totals.accepted > 100
    assert target.totals.missed_replies == 0


def test_a_perfect_drafter_fills_every_round():
    target = pair("parallel", agreement=0.999999)
    target.admit(10, 401)
    drain(target)
    assert target.totals.accepted == target.totals.drafted >= 297


def test_requests_are_spread_over_drafters_and_stay_there():
    target = pair(drafters=2)
    for _ in range(6):
        target.admit(10, 1000)
    homes = [set(end.requests) for end in target.rounds.drafters.ends]
    assert [len(home) for home in homes] == [3, 3]
    for _ in range(30):
        target.round()
    assert [set(end.requests) for end in target.rounds.drafters.ends] == homes


def test_a_long_prompt_is_read_while_the_target_goes_on():
    target = pair()
    target.network.drafters[0].model.seconds = lambda tokens, _: 0.002 + 1e-5 * tokens
    target.rounds.tuning = Tuning(mode="ordinary", compression="off")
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
        target.rounds.tuning = Tuning(mode=mode, gamma=2)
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
