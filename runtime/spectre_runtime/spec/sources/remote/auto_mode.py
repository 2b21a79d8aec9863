"""Mode `auto`: the rounds with a remote drafter that give the most tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from spectre_runtime.estimators.acceptance import PRIOR_AGREEMENT
from spectre_runtime.estimators.costs import Curve
from spectre_runtime.spec.planner.plan import SPECULATION_MARGIN, SWITCH_MARGIN, Estimate, Forecast
from spectre_runtime.spec.sources.remote.forecast import Conditions, forecast, single_round
from spectre_runtime.tuning import RoundKind

# Verifying only the surest drafts lets easy requests finish first. The hard ones then run on in a
# part-empty batch, which a steady-state forecast leaves out, and which costs more in a larger one.
_STRAGGLER_MARGIN = Curve({4: 0.0, 12: 0.1, 24: 0.1})  # the last point keeps it flat beyond
_NEARLY_AS_GOOD = 0.92
# Branches must be done before the round is, or they delay the repair of a miss.
_IDLE_SHARE_FOR_BRANCHES = 0.8
_BRANCHES_PER_REQUEST = 11
_MOST_BRANCHES = 64
# Of a round's time, what probing a poor drafter may take.
PROBE_BUDGET = 0.01


@dataclass(frozen=True)
class RemotePlan(Estimate):
    branches: int = 0
    probe_every: int = 0  # plain rounds between two checks of the drafter's guesses


class AutoMode:
    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = [width for width in widths if width > 1]
        self._current: tuple[RoundKind, int] = ("plain", 1)

    def plan(self, conditions: Conditions, branch_hit_rate: float | None) -> RemotePlan:
        """`branch_hit_rate` is None when branches are switched off."""
        expected = self.best(conditions, branch_hit_rate)
        self._current = (expected.kind, expected.width)
        if expected.kind == "plain":
            return self._plain(conditions, expected)
        if expected.kind == "serial":
            reason = "models share a device" if conditions.shared_device else "drafts are quick"
            return RemotePlan(
                "serial", self._deepest(conditions, expected), reason, expected, conditions
            )
        reason = (
            "repairs pay" if expected.kind == "ordinary" else "waiting costs more than it gains"
        )
        branches = 0 if branch_hit_rate is None else _spare_branches(conditions, expected)
        return RemotePlan(
            expected.kind, expected.width, reason, expected, conditions, branches=branches
        )

    def best(self, conditions: Conditions, branch_hit_rate: float | None) -> Forecast:
        def with_branches(kind: RoundKind, width: int) -> Forecast:
            bare = forecast(conditions, kind, width)
            if kind == "serial" or not branch_hit_rate:
                return bare
            per_request = _spare_branches(conditions, bare) / conditions.speculating
            return forecast(conditions, kind, width, branch_hit_rate * min(1.0, per_request / 2))

        margin = SPECULATION_MARGIN
        if conditions.pass_sizes:
            margin += _STRAGGLER_MARGIN(conditions.batch)

        def merit(option: Forecast) -> float:
            rate = option.rate * (margin if option.kind == "plain" else 1)
            return rate * (SWITCH_MARGIN if (option.kind, option.width) == self._current else 1)

        kinds: tuple[RoundKind, ...] = (
            ("serial",) if conditions.shared_device else ("ordinary", "parallel", "serial")
        )
        options = [with_branches(kind, width) for kind in kinds for width in self._widths]
        return max([forecast(conditions, "plain", 1), *options], key=merit)

    def _deepest(self, conditions: Conditions, best: Forecast) -> int:
        """A forecast drafts to the full width every time. Real waits end when confidence falls.

        So a width that is nearly as good on paper is better: confident chains get to use it. In a
        batch some chain is always confident, and the forecast holds.
        """
        if conditions.speculating > 1:
            return best.width
        return max(
            width
            for width in self._widths
            if forecast(conditions, "serial", width).rate >= _NEARLY_AS_GOOD * best.rate
        )

    def _plain(self, conditions: Conditions, expected: Forecast) -> RemotePlan:
        agreeing = replace(conditions, agreement=max(conditions.agreement, PRIOR_AGREEMENT))
        instant = replace(
            agreeing,
            draft_step=lambda _: 0.0,
            link=0.0,
            draft_prefill_s_per_token=0.0,
            serial_link=None,
        )
        at_best = self.best(instant, None)
        if at_best.kind == "plain":
            return RemotePlan("plain", 1, "batch too large to speculate", expected, conditions)
        # A drafter's timings, like its agreement, are only renewed by asking it for something.
        every = _probe_every(conditions, expected, at_best)
        is_slow = self.best(agreeing, None).kind == "plain"
        reason = "drafter is the bottleneck" if is_slow else "drafter rarely agrees"
        return RemotePlan("plain", 1, reason, expected, conditions, probe_every=every)


def _probe_every(conditions: Conditions, plain: Forecast, at_best: Forecast) -> int:
    budget = PROBE_BUDGET * plain.verify
    if not conditions.shared_device:
        return max(2, ceil(conditions.draft_step(1) / 4 / budget))
    # Here the target waits for a probe, so it spends less the less there is to gain.
    gain = min(1.0, at_best.rate / plain.rate - 1)
    return max(2, ceil(conditions.draft_step(1) / (budget * gain)))


def _spare_branches(conditions: Conditions, expected: Forecast) -> int:
    longest_step = (_IDLE_SHARE_FOR_BRANCHES * expected.verify - conditions.link) / expected.width
    branches = min(_MOST_BRANCHES, _BRANCHES_PER_REQUEST * conditions.speculating)
    while branches and conditions.draft_step(conditions.speculating + branches) > longest_step:
        branches = branches * 3 // 4
    return branches


def draft_floor(conditions: Conditions, width: int, rate: float) -> float:
    """The sum of the last drafts' gains below which one more step is not worth its time."""
    batch = conditions.batch
    widening = max(0.0, conditions.verify(batch * width) - conditions.verify(batch))
    seconds = conditions.draft_step(conditions.speculating) + widening / (batch * (width - 1))
    return rate * seconds / max(conditions.agreement, 0.1)


def repair_pays(conditions: Conditions, width: int, rolled_back: int) -> bool:
    """Whether this round does better by waiting for its rolled-back requests."""
    repair = conditions.link + (width - 1) * conditions.draft_step(rolled_back)
    waiting = single_round(conditions, "ordinary", width, conditions.speculating, repair)
    going = single_round(conditions, "parallel", width, conditions.speculating - rolled_back, 0.0)
    return waiting.rate > going.rate
