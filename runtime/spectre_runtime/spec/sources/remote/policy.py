"""The rounds that the remote drafters would lead in each mode, from their costs and acceptance."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from spectre_runtime.estimators.acceptance import Acceptance
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.planner.pass_costs import PassCosts
from spectre_runtime.spec.planner.plan import Batch, Forecast
from spectre_runtime.spec.sources.remote.auto_mode import AutoMode, RemotePlan, draft_floor
from spectre_runtime.spec.sources.remote.compression import CompressionPlanner
from spectre_runtime.spec.sources.remote.forecast import Conditions
from spectre_runtime.spec.sources.remote.pool import DrafterPool, capacity
from spectre_runtime.spec.sources.remote.prefill import prefill_load, prefill_s_per_token
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.telemetry.saved_costs.measurements import Costs

NO_DRAFTER = "no drafter is answering"
WITHOUT_DRAFTER = "the target has no drafter"

_REPLAN_ROUNDS = 4
_ASSUMED_BRANCH_HIT_RATE = 0.4  # until one is measured, so that branches get tried
# Beyond this many requests some chain is always confident, so a wait never ends early.
_FEW_REQUESTS = 4


class RemotePolicy:
    conditions: Conditions  # behind the latest plan of mode `auto`

    def __init__(
        self, drafters: DrafterPool, costs: PassCosts, stats: RoundStats, agreement: float | None
    ) -> None:
        self.drafters = drafters
        self.costs = costs
        self.stats = stats
        self.acceptance = Acceptance(agreement)
        self.compression = CompressionPlanner()
        self._auto = AutoMode(costs.widths)
        self._planned: tuple[object, RemotePlan] | None = None

    def plan(self, batch: Batch, requests: Sequence[RemoteRequest], speculating: int) -> RemotePlan:
        tuning, usable = batch.tuning, [end for end in self.drafters.ends if end.usable]
        if tuning.mode == "off":
            return RemotePlan("plain", 1, "speculation is off")
        if not usable:
            return RemotePlan("plain", 1, NO_DRAFTER if self.drafters.ends else WITHOUT_DRAFTER)
        if not requests:
            return RemotePlan("plain", 1, "requests cannot speculate")
        if tuning.mode == "hybrid":
            return RemotePlan("parallel", tuning.gamma, "parallel while r ≤ r*")
        if tuning.mode != "auto":
            return RemotePlan(tuning.mode, tuning.gamma, f"mode is {tuning.mode}")
        epoch = self.stats.round_number // _REPLAN_ROUNDS, self.costs.surprises
        occasion = (tuning, batch.size, speculating, len(usable), epoch)
        reviews = tuning.compression == "auto" and self.compression.is_due(self.stats.round_number)
        if reviews or self._planned is None or self._planned[0] != occasion:
            # A drafter that has no time for branches shows as one whose branches never hit.
            rates = (end.latency.branch_hit_rate.get(_ASSUMED_BRANCH_HIT_RATE) for end in usable)
            hit_rate = min(rates) if tuning.branches else None
            conditions = partial(self._conditions, batch, usable, requests, speculating)
            follows = tuning.compression_keeps == "passages" and not self.drafters.any_shares_device
            self.compression.loss.follows_answers = follows
            self.compression.note(requests)
            if reviews:
                self._review(batch, usable, lambda: self._auto.best(conditions(), hit_rate))
            self.conditions = conditions()
            self._planned = occasion, self._auto.plan(self.conditions, hit_rate)
        return self._planned[1]

    def floor(self, plan: RemotePlan) -> float:
        """The `floor` of an Order."""
        is_many = plan.cost and not self.costs.is_ragged and plan.cost.batch > _FEW_REQUESTS
        if plan.forecast is None or is_many:
            return 0.0
        return draft_floor(self.conditions, plan.width, plan.forecast.rate)

    def drafter_is_critical(self, plan: RemotePlan) -> bool:
        """The fixed modes' rule, γ·T_D > T_T: drafting takes longer than the round that hides it.

        On a shared device nothing hides it, and the target loses the drafter's prefill time too.
        """
        if self.drafters.any_shares_device:
            return True
        draft, target = self.stats.t_draft.value, self.stats.t_target.value
        return draft is not None and target is not None and max(2, plan.width) * draft > target

    def measured_costs(self) -> Costs:
        """What a later start with the same setup can begin from."""
        ends = self.drafters.ends
        steps = dict(ends[0].latency.costs.points) if ends else {}
        return Costs(
            verify_ms=dict(self.costs.verify_ms),
            draft_ms={size: seconds * 1e3 for size, seconds in steps.items()},
            agreement=self.acceptance.agreement if self.stats.totals.drafted else None,
        )

    def _review(
        self, batch: Batch, usable: Sequence[TargetEnd], forecast: Callable[[], Forecast]
    ) -> None:
        prefill, room = usable[0].latency.prefill_costs.seconds, max(map(capacity, usable))
        if self.drafters.any_shares_device and not prefill(1):
            self.compression.compress_new_ones()  # the target would wait an unknown time for them
            return

        def seconds(request: RemoteRequest) -> float:
            return prefill(len(request.tokens) - request.planned_hidden(batch.tuning, room))

        self.compression.review(self.stats.round_number, batch.size, forecast, seconds)

    def _conditions(
        self,
        batch: Batch,
        usable: Sequence[TargetEnd],
        requests: Sequence[RemoteRequest],
        speculating: int,
    ) -> Conditions:
        likely = self.drafters.router.likely(usable, self.drafters.link.now())
        latencies = [end.latency for end in likely]
        # Until a long prompt comes, timings alone foresee steps better than a rough figure does.
        for end in usable if self.compression.long_requests else ():
            end.latency.costs.stated_kv_read = end.drafter.kv_read if end.drafter else 0.0
        slowest = max(latencies, key=lambda latency: latency.costs.step(1))  # a round waits for it
        express = all(end.drafter and end.drafter.express for end in likely)
        is_shared, prefill = any(map(self.drafters.shares_device, usable)), 0.0
        room = max(map(capacity, usable))
        if is_shared:
            load = prefill_load(requests, batch.tuning, room)
            prefill = prefill_s_per_token(load, slowest.prefill_costs.seconds)
        cost = self.costs.for_batch(batch.size, batch.context)
        count, long_ones = len(requests), self.compression.long_requests
        hidden = [r.planned_hidden(batch.tuning, room) for r in requests if r in long_ones]
        context, step = min(room, batch.context - sum(hidden) / count), slowest.costs.step
        measured = sum(self.acceptance.agreement_of(r.acceptance) for r in requests) / count
        return Conditions(
            batch=batch.size,
            verify=cache(cost.verify),
            pass_sizes=cost.pass_sizes,
            speculating=speculating,
            agreement=self.compression.agreement(measured, sum(map(bool, hidden)) / count),
            low_confidence_ratio=self.acceptance.low_confidence_ratio,
            draft_step=cache(lambda sequences: step(-(-sequences // len(likely)), context)),
            link=max((each.repair_link if express else each.link).get(0.0) for each in latencies),
            serial_link=max(each.serial_link.get(0.0) for each in latencies) if express else None,
            host_overhead=self.costs.host_overhead(batch.size, serial=False).get(0.0),
            serial_host_overhead=self.costs.host_overhead(batch.size, serial=True).get(0.0),
            shared_device=is_shared,
            draft_prefill_s_per_token=prefill,
        )
