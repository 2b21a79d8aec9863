"""The plan for each mode, from what the target knows of costs and acceptance."""

from collections.abc import Sequence
from functools import cache

from spectre_runtime.estimators.acceptance import Acceptance
from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.link.protocol.request import Request
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.planner.conditions import DrafterCosts, build_conditions
from spectre_runtime.spec.planner.forecast import Conditions
from spectre_runtime.spec.planner.planner import Planner, RoundPlan, least_promise
from spectre_runtime.spec.planner.round_costs import RoundCosts
from spectre_runtime.spec.sources.remote.pool import DrafterPool, capacity
from spectre_runtime.spec.sources.remote.prefill import prefill_load
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.tuning import RoundKind, Tuning

NO_DRAFTER = "no drafter is answering"
WITHOUT_DRAFTER = "the target has no drafter"

_REPLAN_ROUNDS = 4
_PROBED_REQUESTS = 2
_ASSUMED_BRANCH_HIT_RATE = 0.4  # until one is measured, so that branches get tried
# Beyond this many requests some chain is always confident, so a wait never ends early.
_FEW_REQUESTS = 4


class RoundPolicy:
    conditions: Conditions  # behind the planner's latest plan

    def __init__(
        self,
        widths: Sequence[int],
        ragged: bool,
        costs: Costs,
        drafters: DrafterPool,
        stats: RoundStats,
    ) -> None:
        """`ragged`: each request in a pass may have its own width, so padding costs nothing."""
        self.widths = widths
        self.acceptance = Acceptance(costs.agreement)
        self.probes_paused_until = 0  # a round's number
        self.is_ragged = ragged
        self._calibration = costs.verify_ms
        self._costs = RoundCosts(costs.verify_ms, ragged, stats)
        self._sizes = self._costs.curve.sizes if ragged else []
        self._drafters = drafters
        self._stats = stats
        self._planner = Planner(widths)
        self._planned: tuple[object, RoundPlan] | None = None

    def plan(
        self,
        tuning: Tuning,
        requests: Sequence[Request],
        batch: int,
        context: int,
        speculating: int,
    ) -> RoundPlan:
        usable = [end for end in self._drafters.ends if end.usable]
        if tuning.mode == "off":
            return RoundPlan("plain", 1, "speculation is off")
        if not usable:
            return RoundPlan("plain", 1, NO_DRAFTER if self._drafters.ends else WITHOUT_DRAFTER)
        if not requests:
            return RoundPlan("plain", 1, "requests cannot speculate")
        if tuning.mode == "hybrid":
            return RoundPlan("parallel", tuning.gamma, "parallel while r ≤ r*")
        if tuning.mode != "auto":
            return RoundPlan(tuning.mode, tuning.gamma, f"mode is {tuning.mode}")
        epoch = self._stats.round_number // _REPLAN_ROUNDS
        occasion = (tuning, batch, speculating, len(usable), epoch)
        if self._planned is None or self._planned[0] != occasion:
            self.conditions = self._conditions(
                tuning, usable, requests, batch, context, speculating
            )
            hit_rate = _branch_hit_rate(usable) if tuning.branches else None
            self._planned = occasion, self._planner.plan(self.conditions, hit_rate)
        return self._planned[1]

    def pass_conditions(self, batch: int, context: int) -> Conditions:
        """The costs of a pass alone, for a round that the planner has no say in."""
        return Conditions(
            batch, 0, 0.0, self._costs.at(batch, context), lambda _: 0.0, pass_sizes=self._sizes
        )

    def width_for(self, tokens: int) -> int:
        return next(width for width in self.widths if width >= tokens)

    def floor(self, plan: RoundPlan) -> float:
        """What the last drafts must promise for one more step to earn its time."""
        if plan.expected is None or (not self.is_ragged and self.conditions.batch > _FEW_REQUESTS):
            return 0.0
        return least_promise(self.conditions, plan.width, plan.expected.rate)

    def drafter_is_critical(self, plan: RoundPlan) -> bool:
        """Whether γ·T_D > T_T: drafting takes longer than the round that could hide it.

        On a shared device nothing hides it, and the target loses the drafter's prefill time too.
        """
        if self._drafters.any_shares_device:
            return True
        draft, target = self._stats.t_draft.value, self._stats.t_target.value
        return draft is not None and target is not None and max(2, plan.width) * draft > target

    def to_probe(self, requests: Sequence[Request], tuning: Tuning) -> Sequence[Request]:
        """The target waits for a drafter on its own device, so that gets one short request."""
        if not self.conditions.shared_device:
            return requests[:_PROBED_REQUESTS]
        room = max(map(capacity, self._drafters.ends))
        return [r for r in requests if prefill_load([r], tuning, room).backlog <= SHORT_PROMPT][:1]

    def learn(
        self,
        kind: RoundKind,
        width: int,
        drafted: Sequence[int],
        gained: Sequence[int],
        context: int,
        seconds: float,
        wait: float,
        overhead: float = 0.0,
    ) -> None:
        """`seconds` and `wait` make up the round by the clock. `overhead` is the host's part."""
        # On a shared device, drafting ahead slows the pass. The planner never asks for that.
        disturbed = kind in ("ordinary", "parallel") and self._drafters.any_shares_device
        if self._costs.learn(width, drafted, gained, context, seconds, wait, overhead, disturbed):
            self._planned = None
        # Old evidence fades so that speculation gets tried again, which costs as much as a probe.
        if kind != "plain" or self._stats.round_number >= self.probes_paused_until:
            self.acceptance.end_round()

    def costs(self) -> Costs:
        """What a later start with the same setup can begin from."""
        steps = dict(self._drafters.ends[0].latency.costs.points) if self._drafters.ends else {}
        return Costs(
            verify_ms=self._calibration,
            draft_ms={size: seconds * 1e3 for size, seconds in steps.items()},
            agreement=self.acceptance.agreement if self._stats.totals.drafted else None,
        )

    def _conditions(
        self,
        tuning: Tuning,
        usable: Sequence[TargetEnd],
        requests: Sequence[Request],
        batch: int,
        context: int,
        speculating: int,
    ) -> Conditions:
        agreement_of = self.acceptance.agreement_of
        return build_conditions(
            batch=batch,
            speculating=speculating,
            agreement=sum(agreement_of(r.acceptance) for r in requests) / len(requests),
            doubt=self.acceptance.doubt,
            verify=cache(self._costs.at(batch, context)),
            pass_sizes=self._sizes,
            drafter=self._drafter_costs(usable),
            load=lambda: prefill_load(requests, tuning, max(map(capacity, usable))),
        )

    def _drafter_costs(self, usable: Sequence[TargetEnd]) -> DrafterCosts:
        """A round waits for the slowest."""
        likely = self._drafters.router.likely(usable, self._drafters.link.now())
        latencies = [end.latency for end in likely]
        slowest = max(latencies, key=lambda latency: latency.costs.step(1))
        express = all(end.drafter and end.drafter.express for end in likely)
        return DrafterCosts(
            step=cache(lambda sequences: slowest.costs.step(-(-sequences // len(likely)))),
            link=max((each.repair_link if express else each.link).get(0.0) for each in latencies),
            prefill=slowest.prefill_costs.seconds,
            shares_device=any(map(self._drafters.shares_device, usable)),
            serial_link=max(each.serial_link.get(0.0) for each in latencies) if express else None,
        )


def _branch_hit_rate(usable: Sequence[TargetEnd]) -> float:
    """A drafter that has no time for branches shows here as one whose branches never hit."""
    return min(end.latency.branch_hit_rate.get(_ASSUMED_BRANCH_HIT_RATE) for end in usable)
