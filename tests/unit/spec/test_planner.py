"""Mode `auto` on made-up costs, where a figure is the same on every machine."""

from functools import cache
from itertools import pairwise

import pytest

from benchmarks.simulation.hardware import TARGETS, cpu_pair, gpu_pair
from spectre_runtime.estimators.costs import PrefillCosts
from spectre_runtime.spec.planner.formulas import critical_rollback_ratio, prefers_parallel
from spectre_runtime.spec.planner.selection import best_pass
from spectre_runtime.spec.sources.remote.auto_mode import AutoMode, draft_floor
from spectre_runtime.spec.sources.remote.forecast import Conditions, forecast
from spectre_runtime.tuning import Tuning


def conditions(**changes):
    usual = {"batch": 1, "speculating": 1, "agreement": 0.8, "verify": lambda _: 0.3}
    return Conditions(**usual | {"draft_step": lambda _: 0.02} | changes)


@cache
def steady(tuning, batch, rounds):
    """Tokens a second and the totals, with one core for each model."""
    target = cpu_pair(tuning)
    return target.throughput(batch, 50, rounds), target.totals


def test_the_two_kinds_tie_at_r_star():
    gamma, length, t_draft, t_target = 4, 2.98, 37, 260
    r = critical_rollback_ratio(gamma, length, t_draft, t_target)
    ordinary = length / (t_target + (gamma - 1) * t_draft)
    assert (r + (1 - r) * length) / t_target == pytest.approx(ordinary)
    assert prefers_parallel(r, r)
    assert not prefers_parallel(r + 0.01, r)


@pytest.mark.parametrize("length", [0.5, 1.0])
def test_no_wait_pays_when_drafts_gain_nothing(length):
    assert prefers_parallel(1.0, critical_rollback_ratio(4, length, 37, 260))


def test_a_parallel_round_lasts_as_long_as_its_slower_side():
    slow = forecast(conditions(draft_step=lambda _: 0.2), "parallel", 4)
    assert slow.verify + slow.wait == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("changes", "kind", "reason"),
    [
        ({}, "ordinary", "repairs pay"),
        ({"shared_device": True}, "serial", "models share a device"),
        ({"link": 0.15}, "parallel", "waiting costs more than it gains"),
        ({"agreement": 0.01}, "plain", "drafter rarely agrees"),
        ({"draft_step": lambda _: 1.0}, "plain", "drafter is the bottleneck"),
        (
            {"shared_device": True, "draft_prefill_s_per_token": 0.3},
            "plain",
            "drafter is the bottleneck",
        ),
        ({"verify": lambda tokens: 0.1 * tokens}, "plain", "batch too large to speculate"),
    ],
)
def test_each_plan_gives_its_reason(changes, kind, reason):
    plan = AutoMode([1, 2, 4, 8]).plan(conditions(**changes), None)
    assert (plan.kind, plan.reason) == (kind, reason)


def test_one_request_may_draft_deeper_than_its_forecast_and_a_batch_may_not():
    def widths(batch):
        shared = conditions(batch=batch, speculating=batch, agreement=0.6, shared_device=True)
        plan = AutoMode(range(1, 9)).plan(shared, None)
        return plan.width, plan.forecast.width

    alone, forecast_alone = widths(1)
    together, forecast_together = widths(4)
    assert alone > forecast_alone == forecast_together == together > 1


def test_a_draft_must_gain_more_where_it_widens_the_pass():
    free, costly = conditions(), conditions(verify=lambda tokens: 0.3 + 0.02 * tokens)
    assert draft_floor(costly, 4, rate=8) == pytest.approx(2 * draft_floor(free, 4, rate=8))


@pytest.mark.parametrize("shared", [False, True])
def test_auto_compresses_a_long_prompt_when_the_drafter_takes_the_targets_time(shared):
    target = cpu_pair(Tuning(mode="serial"), shared=shared)
    target.admit(4000, 10)
    target.round()
    (request,) = target.rounds.drafters.ends[0].requests.values()
    assert request.num_hidden == (3600 if shared else 0)


def test_a_ragged_pass_takes_the_surest_drafts_that_fit_its_stair():
    stairs = conditions(batch=3, verify=lambda n: 1 if n <= 6 else 2, pass_sizes=[1, 6, 12])
    gains = [[0.99, 0.98, 0.5], [0.3, 0.1], [0.9, 0.2]]
    assert best_pass(stairs, gains, range(1, 9), 0.0).counts == [2, 0, 1]


@pytest.mark.parametrize(("batch", "speculates"), [(4, True), (12, False), (100, False)])
def test_a_small_gain_does_not_pay_for_a_large_ragged_batchs_stragglers(batch, speculates):
    slight = conditions(
        batch=batch,
        speculating=batch,
        verify=lambda tokens: 1 + 0.66 * (tokens / batch - 1),
        draft_step=lambda _: 0.0,
        pass_sizes=[batch],
    )
    assert 1.05 < forecast(slight, "serial", 2).rate / batch < 1.1
    assert (AutoMode([1, 2]).plan(slight, None).kind != "plain") == speculates


def test_a_uniform_pass_is_only_as_wide_as_pays():
    linear = conditions(batch=2, verify=lambda tokens: 10 + tokens)
    assert best_pass(linear, [[0.9, 0.1, 0.01], [0.8]], [1, 2, 4], 0.0).counts == [1, 1]


@pytest.mark.parametrize(("batch", "rounds"), [(1, 300), (4, 90), (12, 36)])
def test_auto_keeps_up_with_the_best_fixed_setting(batch, rounds):
    rivals = [("off", 2), ("hybrid", 4), ("ordinary", 3), ("ordinary", 6), ("parallel", 2)]
    best = max(steady(Tuning(mode=mode, gamma=gamma), batch, rounds)[0] for mode, gamma in rivals)
    assert steady(Tuning(), batch, rounds)[0] >= 0.97 * best


@pytest.mark.parametrize("shared", [False, True])
def test_a_drafter_that_never_agrees_costs_little(shared):
    def rate(mode):
        return cpu_pair(Tuning(mode=mode), agreement=0, shared=shared).throughput(1, 50, 300)

    assert rate("auto") >= 0.97 * rate("off")


def test_the_wait_for_a_shared_drafters_probe_is_counted():
    target = cpu_pair(Tuning(lookup=False), agreement=0, shared=True)
    target.admit(50, 400)
    for _ in range(50):
        target.round()
    waited, speculative = target.totals.seconds.wait, target.totals.rounds["serial"]
    while target.running:
        target.round()
    assert target.totals.rounds["serial"] == speculative
    assert target.totals.seconds.wait > waited


@pytest.mark.parametrize(("to_come", "resumes"), [(6, False), (600, True)])
def test_a_shared_drafter_catches_up_only_if_the_rest_of_the_answer_pays_for_it(to_come, resumes):
    target = cpu_pair(Tuning(mode="serial"), shared=True)
    target.admit(50, 30)
    while target.running:
        target.round()
    target.rounds.tuning = Tuning(mode="off")
    request = target.admit(50, 600 + to_come)
    while len(request.tokens) < 650:
        target.round()
    target.rounds.tuning = Tuning()
    target.round()
    assert (target.rounds.latest.plan.estimate.kind == "serial") == resumes


@pytest.mark.parametrize(("compression", "reads"), [("auto", True), ("off", False)])
def test_a_shared_drafter_reads_a_long_prompt_only_if_the_answer_pays_for_it(compression, reads):
    target = cpu_pair(Tuning(mode="serial"), shared=True)
    target.admit(50, 30)
    while target.running:
        target.round()
    target.rounds.tuning = Tuning(compression=compression)
    before = target.totals.seconds.draft_prefill
    target.admit(6000, 64)
    while target.running:
        target.round()
    assert (target.totals.seconds.draft_prefill > before) == reads


def test_a_shared_drafter_is_probed_less_where_there_is_less_to_gain():
    def probe_every(seconds_a_token):
        def verify(tokens):
            return 0.3 + seconds_a_token * (tokens - 1)

        poor = conditions(agreement=0.01, shared_device=True, verify=verify)
        return AutoMode([1, 2, 4]).plan(poor, None).probe_every

    assert probe_every(0.15) > 4 * probe_every(0.0) > 0


def test_auto_goes_plain_under_load_and_comes_back_without_flapping():
    target = gpu_pair(TARGETS["32B, TP1"], Tuning())
    target.seconds = lambda requests, tokens, context: 0.018 + 0.003 * max(0, tokens - 8)

    def recent_widths(batch):
        target.throughput(batch, 50, 90)
        return [done.gamma for done in target.rounds.stats.recent][-60:]

    assert recent_widths(32).count(1) >= 57
    widths = recent_widths(1)
    assert sum(width > 1 for width in widths) > 45
    plans = []
    for _ in range(200):
        target.round()
        plans.append(
            (target.rounds.latest.plan.estimate.kind, target.rounds.latest.plan.estimate.width)
        )
    assert sum(before != after for before, after in pairwise(plans)) <= 20


def test_branches_make_most_rollbacks_free():
    rate, totals = steady(Tuning(), 1, 300)
    rate_without, totals_without = steady(Tuning(branches=False), 1, 300)
    assert rate > 1.04 * rate_without
    assert totals.branch_hits > 0.5 * totals.rollbacks
    assert totals_without.branch_hits == 0


def test_auto_recovers_from_timings_taken_on_a_busy_machine():
    target = cpu_pair(Tuning(mode="serial"), shared=True)
    model = target.network.drafters[0].model
    usual, model.seconds = model.seconds, lambda *_: 0.3
    target.throughput(1, 50, 12)
    model.seconds, target.rounds.tuning = usual, Tuning()
    assert target.throughput(1, 50, 450) > 1.7 * cpu_pair(Tuning(mode="off")).throughput(1, 50, 9)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("batch", [1, 8, 64])
def test_status_claims_the_gain_by_the_clock(batch, shared):
    def run(mode):
        target = gpu_pair(TARGETS["32B, TP1"], Tuning(mode=mode), shared=shared)
        return target.throughput(batch, 512, max(120, 400 // batch)), target.rounds.stats

    (plain, _), (rate, stats) = run("off"), run("auto")
    assert rate > 1.15 * plain
    assert stats.plain_seconds.value / stats.seconds.value == pytest.approx(rate / plain, rel=0.05)


def test_probes_of_a_shared_gpu_cost_little_even_if_each_needs_a_slow_prefill():
    def rate(mode):
        target = gpu_pair(TARGETS["32B, TP1"], Tuning(mode=mode), agreement=0, shared=True)
        target.network.drafters[0].model.seconds = lambda tokens, _: 0.002 + 0.05 * (tokens > 4)
        return target.throughput(1, 50, 900)

    assert rate("auto") >= 0.98 * rate("off")


def test_a_short_prefills_fixed_cost_is_not_charged_to_every_token_of_a_long_one():
    costs = PrefillCosts()
    costs.observe(1024, 0.020)
    for _ in range(100):
        costs.observe(32, 0.016)
    assert [costs.seconds(n) for n in (16, 32, 2048)] == pytest.approx([0.008, 0.016, 0.040])


def test_express_rounds_can_make_serial_the_best_kind_on_two_devices():
    def kind(serial_link):
        batch = conditions(
            batch=64,
            speculating=64,
            verify=lambda tokens: 0.016 + 6e-5 * tokens,
            draft_step=lambda sequences: 0.0017 + 3e-6 * sequences,
            link=0.003,
            serial_link=serial_link,
        )
        return AutoMode([1, 2, 3, 4]).plan(batch, None).kind

    assert (kind(None), kind(0.001)) == ("ordinary", "serial")
