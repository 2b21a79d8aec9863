"""Counts and moving averages of what rounds did. Another thread may read it at any time."""

from collections import deque
from collections.abc import Callable, Sequence
from operator import le

from spectre_runtime.estimators.average import Average
from spectre_runtime.link.protocol.breaker import BreakerState
from spectre_runtime.link.protocol.messages import Work
from spectre_runtime.link.protocol.target_end import LinkFault
from spectre_runtime.spec.planner.formulas import critical_rollback_ratio
from spectre_runtime.spec.round import Round
from spectre_runtime.telemetry.snapshot import (
    RECENT_EVENTS,
    RECENT_ROUNDS,
    Event,
    RoundRecord,
    Totals,
)
from spectre_runtime.tuning import GAMMA_LIMIT

# Quicker rounds weigh less in the speed-up, so that it always covers a few seconds.
_FULL_WEIGHT_S = 0.1


class RoundStats:
    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self.wall_clock = wall_clock
        self.totals = Totals()
        self.graphs = False
        self.fallbacks: list[str] = []
        self.round_number = 0
        self.recent: deque[RoundRecord] = deque(maxlen=RECENT_ROUNDS)
        self.events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self.measured_at: float | None = None  # the last round with drafts, by the wall clock
        self.t_draft = Average(64)
        self.t_target = Average(16)
        self.accept_length = Average(48)
        self.rollback_ratio = Average(32)
        self.by_position = [Average(128) for _ in range(GAMMA_LIMIT - 1)]
        self.seconds = Average(32)
        self.waits = Average(32)
        self.plain_seconds = Average(32)  # that plain rounds would have taken for the same tokens

    def r_star(self, gamma: int) -> float | None:
        length, draft, target = self.accept_length.value, self.t_draft.value, self.t_target.value
        if length is None or draft is None or target is None:
            return None
        return critical_rollback_ratio(gamma, length, draft, target)

    def restart_speedup(self) -> None:
        for average in (self.seconds, self.waits, self.plain_seconds):
            average.restart()

    def count(self, fault: LinkFault, times: int = 1) -> None:
        setattr(self.totals, fault, getattr(self.totals, fault) + times)

    def event(self, kind: str, text: str) -> None:
        self.events.append(Event(self.wall_clock(), kind, text))

    def breaker_moved(self, name: str, before: BreakerState, state: BreakerState) -> None:
        # A dead drafter's failed probes would fill the log.
        if before == "closed":
            self.totals.breaker_trips += 1
            self.event("breaker", f"{name} stopped answering in time: breaker open")
        elif state == "closed":
            self.event("breaker", f"{name} answers again: breaker closed")

    def worked(self, work: Work) -> None:
        totals = self.totals
        for _, seconds in work.steps:
            self.t_draft.add(seconds)
            totals.seconds.draft += seconds
        totals.draft_steps += len(work.steps)
        totals.seconds.draft_prefill += work.prefill_seconds
        totals.rollbacks += work.rollbacks
        totals.branch_hits += work.branch_hits

    def time_round(self, seconds: float, wait: float, plain: float, mean_run: float) -> None:
        """`plain` is what a plain round would have taken."""
        weight = min(1.0, plain / _FULL_WEIGHT_S)
        self.seconds.add(seconds + wait, weight)
        self.waits.add(wait, weight)
        self.plain_seconds.add(plain * mean_run, weight)

    def round_done(self, done: Round, gained: Sequence[int], verify: float) -> None:
        totals, batch, tokens = self.totals, len(gained), sum(gained)
        kind, drafted = done.kind, [len(drafts) for drafts in done.drafts]
        totals.lookup_rounds += kind != "plain" and not done.asked_lead
        totals.prepared_rounds += done.prepared_ahead
        totals.mode_switches += bool(self.recent) and self.recent[-1].kind != kind
        totals.rounds[kind] += 1
        totals.request_rounds += batch
        totals.seconds.verify += verify
        totals.seconds.wait += done.wait
        self.round_number += 1
        self.recent.append(
            RoundRecord(self.round_number, self.wall_clock(), kind, done.width, batch, tokens)
        )
        with_drafts = batch - drafted.count(0)
        if not with_drafts:
            return
        self._credit_sources(done, sum(drafted), gained)
        totals.drafted += sum(drafted)
        totals.accepted += tokens - batch
        totals.drafted_request_rounds += with_drafts
        self.measured_at = self.recent[-1].time
        if kind == "serial":  # other kinds count r before their pass, to choose by it
            self.rollback_ratio.add(sum(map(le, gained, drafted)) / with_drafts)
        self.t_target.add(verify)
        self.accept_length.add(1 + (tokens - batch) / with_drafts, min(with_drafts, 8))
        offered, accepted = with_drafts, batch - gained.count(1)
        for position in range(1, max(drafted) + 1):
            self.by_position[position - 1].add(accepted / offered, min(offered, 16))
            offered -= drafted.count(position)
            accepted -= gained.count(position + 1)

    def _credit_sources(self, done: Round, drafted: int, gained: Sequence[int]) -> None:
        sources, accepted = self.totals.sources, sum(gained) - len(gained)
        for row, origins in done.origins.items():
            for name in set(origins):
                sources[name].drafted += origins.count(name)
                sources[name].accepted += origins[: gained[row] - 1].count(name)
            drafted, accepted = drafted - len(origins), accepted - (gained[row] - 1)
        if done.plan.lead:
            sources[done.plan.lead].drafted += drafted
            sources[done.plan.lead].accepted += accepted
