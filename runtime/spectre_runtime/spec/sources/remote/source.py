"""Drafts from the remote drafters. Their speed decides the kind of round."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from spectre_runtime.link.protocol.messages import Order, Stage
from spectre_runtime.link.protocol.request import Request, common_prefix
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.planner.formulas import prefers_parallel
from spectre_runtime.spec.planner.planner import RoundPlan, repair_pays
from spectre_runtime.spec.planner.policy import RoundPolicy
from spectre_runtime.spec.round import Round
from spectre_runtime.spec.sources.base import DraftSource, Proposal
from spectre_runtime.spec.sources.remote.express import ExpressRound
from spectre_runtime.spec.sources.remote.pool import DrafterPool
from spectre_runtime.spec.sources.remote.probes import Probes
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.tuning import RoundKind, Tuning

WAITED_TOO_LONG = "waited too long for drafts"

Groups = dict[TargetEnd, list[Request]]


class ModelSource(DraftSource):
    id = "model"
    is_instant = False

    def __init__(self, drafters: DrafterPool, policy: RoundPolicy, stats: RoundStats) -> None:
        self._drafters = drafters
        self._policy = policy
        self._stats = stats
        self._probes = Probes(drafters, policy, stats)
        self._lost_before_undrafted = 0.0  # before every running request that cannot speculate
        # These describe the round that is being gathered.
        self._may_wait = True
        self._probes_now = False
        self._groups: Groups = {}
        self._waiting_since = 0.0
        self._express: ExpressRound | None = None
        self._express_drafts: list[list[int]] | None = None

    def is_on(self, planned: Round) -> bool:
        return planned.kind != "plain"

    def open(self, request: Request) -> None:
        request.lost_before = self._drafters.budget.lost

    def release(self, request: Request) -> None:
        self._drafters.release(request)

    def send_prompts(self, requests: Sequence[Request], tuning: Tuning, plan: RoundPlan) -> None:
        """So that the drafters prefill them while the target does."""
        for end, group in self._assign(requests, tuning, plan).items():
            # On one device the two prefills would only slow each other.
            if not self._drafters.shares_device(end):
                order = self._order(end, plan, wait=False, branches=False)
                end.sync([(request, 0) for request in group], order, self._drafters.link.now())
        self._drafters.flush()

    def prepare(self, planned: Round) -> None:
        """Set the round's kind and width from its plan, as far as the drafters can follow it."""
        requests = planned.speculating
        if self._drafters.budget.lost:
            self._open_budget(requests, len(planned.requests))
        self._may_wait = self._drafters.may_wait(len(requests))
        if not self._may_wait:
            planned.plan = self._without_waits(planned.plan)
        self._groups, self._waiting_since = {}, 0.0
        self._express = self._express_drafts = None
        plan, number = planned.plan, self._stats.round_number
        self._probes_now = plan.kind == "plain" and self._probes.is_due(plan)
        if plan.kind == "plain":
            planned.waits = self._probes_now and self._drafters.any_shares_device
        elif any(r.max_drafts and r.rest_until <= number for r in requests):
            planned.kind, planned.width, planned.waits = plan.kind, plan.width, True

    def stand_by(self, planned: Round, running: Round | None, settle: Callable[[], None]) -> None:
        """Send what can go out before the running pass has ended."""
        plan = planned.plan
        if self._probes_now:
            planned.wait = self._probes.send(planned.speculating, planned.tuning, plan, settle)
        elif planned.is_flexible or not planned.prepared_ahead:
            return
        elif running and running.kind == planned.kind == "serial":
            order = Order(floor=self._policy.floor(plan), odds=tuple(self._policy.acceptance.odds))
            self._express = ExpressRound.announce(
                self._drafters, running.requests, planned.requests, plan.width - 1, order
            )

    @property
    def is_express(self) -> bool:
        return self._express is not None

    def start_express(self, done: Round, runs: Sequence[list[int]]) -> None:
        """The drafter takes each run for its own drafts, so another source's rules this out."""
        origins = done.origins.items()
        if self._express and all(len(runs[row]) - 1 <= origin.start for row, origin in origins):
            self._express.start(runs)
            self._waiting_since = self._drafters.link.now()

    def expected_gains(self, planned: Round, request: Request) -> list[float]:
        depth = min(planned.plan.width - 1, request.max_drafts)
        if len(request.drafts.tokens) >= depth:
            return self.propose(request, depth).gains
        agreement = self._policy.acceptance.agreement_of(request.acceptance)
        return [agreement**position for position in range(1, depth + 1)]

    def wait_seconds(self, planned: Round, requests: Sequence[Request]) -> float:
        plan, conditions = planned.plan, self._policy.conditions
        if plan.kind == "parallel" or plan.expected is None:
            return 0.0
        if plan.kind == "serial":
            return plan.expected.wait - (plan.width - 1) * (
                conditions.draft_step(conditions.speculating) - conditions.draft_step(len(requests))
            )
        short = _num_short(requests, plan.width)
        return conditions.link + (plan.width - 1) * conditions.draft_step(short) if short else 0.0

    def ask(self, planned: Round, requests: Sequence[Request]) -> None:
        plan, wanted = planned.plan, [request for request in requests if request.max_drafts]
        self._groups = self._assign(wanted, planned.tuning, plan)
        if not self._groups:
            planned.kind = "plain"
            return
        planned.asked_model = True
        planned.kind, planned.wait = self._choose_kind(planned.tuning, plan)
        if planned.kind != "parallel":
            self._waiting_since = self._waiting_since or self._drafters.link.now()
            self._send(lambda request: min(plan.width - 1, request.max_drafts), plan, wait=True)

    def collect(self, planned: Round) -> None:
        if planned.kind in ("serial", "ordinary"):
            self._drafters.wait(self._groups, Stage.READY)
            planned.wait += self._drafters.link.now() - self._waiting_since
        if self._express and (drafts := self._express.drafts()):
            self._express_drafts = drafts
            self._stats.totals.express_rounds += 1

    def drafts(self, planned: Round) -> list[list[int]]:
        """Every row's, up to the planned width, without the time that their gains would take."""
        most = planned.plan.width - 1
        return self._express_drafts or [
            r.drafts.tokens[: min(most, r.max_drafts)] if r else [] for r in planned.requests
        ]

    def propose(self, request: Request, most: int) -> Proposal:
        chain = request.drafts
        gains = self._policy.acceptance.gains(request.acceptance, chain.confidence[:most])
        return Proposal(chain.tokens[:most], gains)

    def draft_ahead(self, planned: Round) -> None:
        """In a parallel round, past those of the model's own drafts that are being verified."""
        if planned.kind == "parallel":
            counts = dict(zip(planned.requests, map(len, planned.drafts), strict=True))
            counts |= {planned.requests[row]: o.start for row, o in planned.origins.items()}
            self._send(counts.__getitem__, planned.plan, wait=False)

    def committing(self, done: Round, runs: Sequence[list[int]]) -> Callable[[], None]:
        if done.kind != "serial" or not done.asked_model:
            self._drafters.exchange()  # so that the drafter's guess of the bonus token is scored
        offered = [request.chains if request else [] for request in done.requests]

        def learn() -> None:
            acceptance = self._policy.acceptance
            for request, run, chains in zip(done.requests, runs, offered, strict=True):
                if request and chains:
                    matched = common_prefix(chains[0].tokens, run)
                    acceptance.score(request.acceptance, chains[0].confidence[: len(run)], matched)
                elif len(run) > 1 and done.plan.kind != "plain":
                    acceptance.skip(len(run) - 1)
            for end in self._drafters.ends:
                end.breaker.end_round()
                if done.kind == "parallel" or not done.asked_model:
                    end.latency.did_not_wait()

        return learn

    def _open_budget(self, requests: Sequence[Request], batch: int) -> None:
        budget = self._drafters.budget
        if len(requests) == batch:
            self._lost_before_undrafted = budget.lost
        budget.serve(min([self._lost_before_undrafted, *(r.lost_before for r in requests)]))

    def _without_waits(self, plan: RoundPlan) -> RoundPlan:
        if plan.kind == "plain":
            return plan
        if self._drafters.any_shares_device:  # drafting ahead would slow the target's passes
            return RoundPlan("plain", 1, WAITED_TOO_LONG)
        return replace(plan, kind="parallel", reason=WAITED_TOO_LONG)

    def _assign(self, requests: Sequence[Request], tuning: Tuning, plan: RoundPlan) -> Groups:
        return self._drafters.assign(requests, tuning, self._policy.drafter_is_critical(plan))

    def _choose_kind(self, tuning: Tuning, plan: RoundPlan) -> tuple[RoundKind, float]:
        """The kind, and the seconds waited to find it out."""
        if plan.kind == "serial":
            return "serial", 0.0
        wait = 0.0
        if plan.kind == "parallel" and self._may_wait:
            # Work drafted ahead may yet be usable, so the slower side sets the round's length.
            still_drafting = [
                end
                for end, group in self._groups.items()
                if any(not r.diverged and len(r.drafts.tokens) < plan.width - 1 for r in group)
            ]
            wait = self._drafters.wait(still_drafting, Stage.DONE)
        requests = [request for group in self._groups.values() for request in group]
        ratio = sum(not request.chains for request in requests) / len(requests)
        self._stats.rollback_ratio.add(ratio)
        if not self._may_wait or (wait and not self._drafters.may_wait(len(requests))):
            parallel = True
        elif tuning.mode == "hybrid":
            parallel = prefers_parallel(ratio, self._stats.r_star(plan.width))
        elif tuning.mode == "auto" and plan.kind == "ordinary":
            short = _num_short(requests, plan.width)
            parallel = not short or not repair_pays(self._policy.conditions, plan.width, short)
        else:
            parallel = plan.kind == "parallel"
        return ("parallel" if parallel else "ordinary"), wait

    def _send(self, num_verified: Callable[[Request], int], plan: RoundPlan, wait: bool) -> None:
        for end, group in self._groups.items():
            if end.usable and (wait or not end.busy):
                kept = [(r, num_verified(r)) for r in group if r.id in end.requests]
                order = self._order(end, plan, wait, branches=True)
                end.sync(kept, order, self._drafters.link.now(), self._drafters.budget.available)
        self._drafters.flush()

    def _order(self, end: TargetEnd, plan: RoundPlan, wait: bool, branches: bool) -> Order:
        return Order(
            wait=wait,
            ahead=0 if plan.kind == "serial" else plan.width,
            branches=plan.branches if branches else 0,
            floor=self._policy.floor(plan) if wait else 0.0,
            odds=tuple(self._policy.acceptance.odds),
            takes_turns=plan.kind == "serial" and self._drafters.shares_device(end),
        )


def _num_short(requests: Sequence[Request], width: int) -> int:
    """Requests that hold fewer drafts than a round of this width would verify."""
    return sum(len(r.drafts.tokens) < min(width - 1, r.max_drafts) for r in requests)
