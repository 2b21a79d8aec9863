"""One batch kept decoding while the width changes under it, so its prompts are prefilled once."""

import asyncio
import time
from collections.abc import Callable, Sequence

from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.load import Traffic, run_beside
from spectre_runtime.measure.rounds import RoundFigures, round_figures
from spectre_runtime.spec.planner.formulas import critical_rollback_ratio
from spectre_runtime.telemetry.saved_costs.measurements import SweepPoint
from spectre_runtime.telemetry.snapshot import Snapshot, Totals

# The round under way when a setting changes, and one whose drafts were made for the old width.
SETTLING_ROUNDS = 2
# The drafter prefills a long prompt in the background, and its request has no drafts until then.
CATCH_UP_S = 120.0
SHORTEST_POLL_S, LONGEST_POLL_S = 0.01, 1.0


class BatchEnded(Exception):
    """A request reached its length before the measurements were done."""


class BatchTooLarge(Exception):
    """The target will not run this many of these requests together."""


class HeldBatch:
    def __init__(self, client: Client, traffic: Traffic, context: int, rounds: int) -> None:
        self._client, self._traffic, self._context, self._rounds = client, traffic, context, rounds
        self._batch = traffic.load.concurrency

    def measure(
        self,
        gammas: Sequence[int | None],
        on_point: Callable[[SweepPoint], None],
        on_other_clients: Callable[[], None],
    ) -> None:
        self._client.set(self._settings(gammas[0]))
        idle = self._client.status()

        async def work() -> None:
            admitted = (await self._until_full(idle)).totals - idle.totals
            for gamma in gammas:
                self._client.set(self._settings(gamma))
                before = await self._settled(needs_drafts=gamma not in (1, None))
                # A hit rate needs more rounds than a time does.
                after = await self._after_rounds(before, self._rounds * (1 if gamma else 2))
                figures = round_figures(after.totals - before.totals)
                if (figures.mean_batch or 0) > self._batch:
                    on_other_clients()
                seconds = after.recent_rounds[-1].time - before.recent_rounds[-1].time
                on_point(self._point(gamma, figures, seconds, admitted))

        asyncio.run(run_beside(work, [self._traffic]))

    @staticmethod
    def _settings(gamma: int | None) -> dict[str, object]:
        if gamma is None:
            return {"mode": "auto"}
        # In ordinary rounds every request brings a full draft, so T_T and L are those of γ.
        return {"mode": "off"} if gamma == 1 else {"mode": "ordinary", "gamma": gamma}

    async def _until_full(self, idle: Snapshot) -> Snapshot:
        def is_full(snapshot: Snapshot) -> bool:
            rounds = _rounds_between(idle, snapshot)
            if rounds and snapshot.recent_rounds[-1].batch >= self._batch:
                return True
            prefilled = snapshot.totals.prefill_tokens
            stalled_since = admitted.setdefault(prefilled, rounds)
            if snapshot.target.queued and rounds > stalled_since + self._rounds + SETTLING_ROUNDS:
                raise BatchTooLarge
            return False

        admitted: dict[int, int] = {}  # the round at which each count of prefill tokens was seen
        started = time.monotonic()
        return await self._poll(is_full, lambda _: (time.monotonic() - started) / 10)

    async def _settled(self, needs_drafts: bool) -> Snapshot:
        deadline = time.monotonic() + CATCH_UP_S
        earlier = await self._after_rounds(self._client.status(), SETTLING_ROUNDS - 1)
        while True:
            later = await self._after_rounds(earlier, 1)
            gained = later.totals - earlier.totals
            if not needs_drafts or gained.drafted_request_rounds == gained.request_rounds:
                return later
            if later.state != "ready" or time.monotonic() > deadline:
                raise SpectreError(
                    "Some requests of the sweep get no drafts. See "
                    "`spectre status`, or try a smaller --batch or --context."
                )
            earlier = later

    async def _after_rounds(self, start: Snapshot, rounds: int) -> Snapshot:
        """Asking for status costs the target CPU, so sleep through most of the rounds."""

        def remaining(snapshot: Snapshot) -> int:
            return rounds - _rounds_between(start, snapshot)

        def pause(snapshot: Snapshot) -> float:
            times = [past.time for past in snapshot.recent_rounds[-2:]]
            return (times[-1] - times[0]) * (remaining(snapshot) - 0.7)

        return await self._poll(lambda snapshot: remaining(snapshot) <= 0, pause)

    async def _poll(
        self, is_done: Callable[[Snapshot], bool], pause: Callable[[Snapshot], float]
    ) -> Snapshot:
        """This ends, because each request ends at its length or after a limited silence."""
        while True:
            snapshot = self._client.status()
            for reply in self._traffic.replies:
                if reply.error:
                    raise SpectreError(
                        f"A request of the sweep failed: {reply.error}. "
                        "Check the target's log, or try a smaller --context or --rounds."
                    )
                if reply.ended:
                    raise BatchEnded
            if is_done(snapshot):
                return snapshot
            await asyncio.sleep(min(max(pause(snapshot), SHORTEST_POLL_S), LONGEST_POLL_S))

    def _point(
        self, gamma: int | None, figures: RoundFigures, seconds: float, admitted: Totals
    ) -> SweepPoint:
        """`admitted`: what the target counted while the batch filled."""
        mean_batch = figures.mean_batch or 0.0
        if mean_batch < self._batch:
            raise BatchEnded
        if gamma not in (1, None) and not figures.drafted:
            raise SpectreError("No drafts reached the target. `spectre status` says why.")
        rounds = sum(figures.rounds.values())
        t_target, wait = figures.t_target_ms or 0.0, figures.wait_ms or 0.0
        t_draft, length, r_star = figures.t_draft_ms, figures.accept_length, None
        if gamma == 1:  # a drafter may still have worked, to keep up
            t_draft = None
        elif gamma and t_target and t_draft and length:
            r_star = critical_rollback_ratio(gamma, length, t_draft, t_target)
        elif gamma and (steps := round(figures.drafted / rounds / mean_batch) - 1) > 0:
            t_draft = wait / steps  # a head, whose first draft takes no step
        return SweepPoint(
            context=self._context,
            prompt_tokens=admitted.prefill_tokens / self._batch,
            batch=self._batch,
            gamma=gamma,
            rounds=rounds,
            round_ms=1000 * seconds / rounds,
            t_target_ms=t_target,
            wait_ms=wait,
            verified_tokens=mean_batch + figures.drafted / rounds,
            prefill_ms_per_token=round_figures(admitted).prefill_ms_per_token or 0.0,
            t_draft_ms=t_draft,
            accept_length=length,
            rollback_ratio=figures.rollback_ratio if length else None,
            branch_hit_rate=figures.branch_hit_rate if length else None,
            r_star=r_star,
        )


def _rounds_between(earlier: Snapshot, later: Snapshot) -> int:
    return sum((later.totals - earlier.totals).rounds.values())
