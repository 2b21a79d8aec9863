"""Drains, pools and routing in the simulation."""

from math import inf

import pytest

from benchmarks.simulation.fleet import (
    PHASES,
    POOL,
    Dns,
    Scenario,
    best_fixed,
    plain_rate,
    simulate,
)
from benchmarks.simulation.hardware import HOST, LINK_S, TARGETS, GpuModel, small_drafter
from benchmarks.simulation.language import VOCABULARY, plain_answer
from benchmarks.simulation.network import Drafter, Network
from benchmarks.simulation.overlap import OverlappedTarget
from spectre_runtime.link.protocol.messages import DrafterLoad, Hello, Welcome
from spectre_runtime.spec.assembly import build_membership
from spectre_runtime.spec.report import snapshot
from spectre_runtime.spec.sources.remote.membership import MAX_LINKS
from spectre_runtime.telemetry.snapshot import Target
from spectre_runtime.tuning import Tuning
from tests.unit.link.test_drafter_end import asking, drafter, tell, work


class PoolNetwork(Network):
    def open(self, key, address):
        assert key == len(self.drafters)
        self.drafters.append(Drafter(small_drafter()))

    def drop(self, key):
        pass


def target_with(drafters, mode="ordinary"):
    network = PoolNetwork([Drafter(small_drafter(), express=True) for _ in range(drafters)], LINK_S)
    tuning = Tuning(mode=mode, lookup=False)
    return OverlappedTarget(network, TARGETS["32B, TP1"].seconds, tuning, HOST)


def status(target):
    return snapshot(target.rounds, Target(model="made up"))


def run(target, seconds, membership=None):
    """Returns the drafts accepted meanwhile. The target must stay ready."""
    until, accepted = target.network.clock + seconds, target.totals.accepted
    while target.network.clock < until:
        if membership:
            membership.apply()
        target.round()
        assert status(target).state == "ready"
    return target.totals.accepted - accepted


def stop(target, number):
    stopping = target.network.drafters[number]
    stopping.end.drain()
    stopping.has_work, stopping.clock = True, max(stopping.clock, target.network.clock)
    for _ in range(4):
        target.round()
    assert not stopping.end.peers and not stopping.model.sequences
    stopping.is_cut_off, stopping.frozen_until = True, inf
    return stopping


def start_again(stopped, target):
    stopped.restart()
    stopped.inbox.clear()
    stopped.is_cut_off, stopped.frozen_until = False, target.network.clock


def requests_by_drafter(target):
    return [each.requests for each in status(target).drafters]


def assert_undisturbed(target):
    totals = target.totals
    assert (totals.missed_replies, totals.breaker_trips, totals.resyncs) == (0, 0, 0)
    for request in target.running:
        prompt, answer = request.tokens[: request.prompt_len], request.tokens[request.prompt_len :]
        assert answer == plain_answer(prompt, len(answer))


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid", "auto"])
def test_a_rolling_restart_loses_nothing(mode):
    target = target_with(2, mode)
    for _ in range(4):
        target.admit(20, 1 << 20)
    run(target, 0.5)
    assert requests_by_drafter(target) == [2, 2]
    for number, moved in ((0, [0, 4]), (1, [4, 0])):
        stopped = stop(target, number)
        assert run(target, 4) > 100  # for longer than a silent drafter is given
        assert requests_by_drafter(target) == moved
        start_again(stopped, target)
        run(target, 1)
    assert not any(each.draining for each in status(target).drafters)
    assert_undisturbed(target)


def test_a_target_stays_ready_when_its_only_drafter_drains_but_not_when_it_dies():
    target = target_with(1, "serial")
    target.admit(20, 1 << 20)
    run(target, 0.5)
    stopped = stop(target, 0)
    assert run(target, 4) == 0
    start_again(stopped, target)
    assert run(target, 2) > 20
    assert_undisturbed(target)
    stopped.frozen_until = inf
    for _ in range(10):
        target.round()
    assert status(target).state == "degraded"


def test_a_draining_drafter_serves_a_target_until_it_parts():
    end, model = drafter()
    tell(end, b"a", Hello("same", VOCABULARY, 0, []))
    end.drain()
    assert end.outbox[-1][1].is_draining
    tell(end, b"a", asking(1, 7))
    assert [len(reply.drafts) for _, reply in work(end)] == [1]
    (reply,) = tell(end, b"new", Hello("same", VOCABULARY, 0, []))
    assert isinstance(reply, Welcome) and reply.is_draining
    assert list(end.peers) == [b"a"]
    tell(end, b"a", Hello("same", VOCABULARY, 1, [], parting=True))
    assert not end.peers and not model.sequences


@pytest.fixture
def pooled():
    target, dns = target_with(0), Dns()
    membership = build_membership(
        target.spec, target.capabilities, target.rounds, dns, target.network
    )
    for _ in range(4):
        target.admit(20, 1 << 20)
    return target, dns, membership


def test_a_pool_grows_and_shrinks_under_load(pooled):
    target, dns, membership = pooled
    for members, endpoints in ((["a"], [POOL]), (["a", "b"], ["a", "b"]), (["b"], [POOL])):
        dns.publish(members)
        assert run(target, 1, membership) > 50
        listed = status(target).drafters
        assert [(each.address, each.pool) for each in listed] == [(m, POOL) for m in members]
        assert [each.endpoint for each in listed] == endpoints
    assert not target.network.drafters[0].end.peers
    assert_undisturbed(target)


@pytest.mark.parametrize(("drains", "state"), [(True, "ready"), (False, "degraded")])
def test_an_empty_pool_is_a_fault_unless_its_last_member_drained(pooled, drains, state):
    target, dns, membership = pooled
    dns.publish(["a"])
    run(target, 1, membership)
    if drains:
        stop(target, 0)
    dns.publish([])
    membership.apply()
    now = status(target)
    assert (now.state, [(d.endpoint, d.connected) for d in now.drafters]) == (
        state,
        [(POOL, False)],
    )


def test_a_pool_beyond_the_limit_is_cut_and_reported(pooled):
    target, dns, membership = pooled
    dns.publish(map(str, range(MAX_LINKS + 2)))
    membership.apply()
    assert len(status(target).drafters) == MAX_LINKS
    assert status(target).events[-1].text.startswith("2 drafters are unused")


def report(target, number, **load):
    target.network.drafters[number].end._load = lambda: DrafterLoad(**load)


def test_many_quick_native_requests_weigh_less_than_a_few_slow_ones():
    target = target_with(2)
    report(target, 0, native_running=2, native_step=0.05)
    report(target, 1, native_running=40, native_step=0.003)
    target.idle(1)
    for _ in range(4):
        target.admit(20, 1 << 20)
    assert requests_by_drafter(target) == [0, 4]


@pytest.mark.parametrize(("slower", "expected"), [(1.3, [2, 2]), (4, [0, 4])])
def test_a_drafter_is_avoided_once_it_has_proved_clearly_slower(slower, expected):
    target = target_with(2)
    model = target.network.drafters[0].model
    model.seconds = lambda *step, seconds=model.seconds: slower * seconds(*step)
    for _ in range(2):
        while target.running:
            target.abort(target.running[0])
        for _ in range(4):
            target.admit(20, 1 << 20)
        run(target, 1)
    assert requests_by_drafter(target) == expected


def test_running_requests_leave_a_drafter_whose_own_users_return():
    target = target_with(2)
    for _ in range(4):
        target.admit(20, 1 << 20)
    run(target, 3)
    assert requests_by_drafter(target) == [2, 2]
    report(target, 0, native_running=64, native_step=0.02)
    run(target, 3)
    assert requests_by_drafter(target) == [0, 4]
    assert_undisturbed(target)


@pytest.mark.slow
@pytest.mark.extended
def test_32_targets_share_8_drafters_nearly_as_well_as_the_best_fixed_assignment():
    slower = GpuModel(weights=0.045, arithmetic=2.7e-4, kv=1.6e-7)  # fewer rounds to simulate
    scenario = Scenario(batch=2, model=slower, phase_s=4, group_sizes=(2, 4, 8))
    outcome, plain = simulate(scenario, PHASES), plain_rate(scenario)
    for number, phase in enumerate(PHASES):
        rates = outcome.of_phase(number)
        assert sum(rates) > 0.9 * best_fixed(scenario, phase)
        assert min(rates) > 1.3 * plain
    assert not any(totals.missed_replies or totals.breaker_trips for totals in outcome.totals)
