"""One round, from the choice of its kind to its committed tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre_runtime.control.formulas import prefers_parallel
from spectre_runtime.control.planner import Plan, drafts_to_verify, repair_pays
from spectre_runtime.control.tuning import RoundKind, Tuning
from spectre_runtime.protocol.messages import Order, Stage
from spectre_runtime.protocol.request import Request, common_prefix
from spectre_runtime.protocol.target_end import TargetEnd
from spectre_runtime.rounds.drafters import Drafters
from spectre_runtime.rounds.outlook import Outlook
from spectre_runtime.rounds.tally import Tally

Groups = dict[TargetEnd, list[Request]]


@dataclass
class Round:
    kind: RoundKind
    width: int
    requests: Sequence[Request | None]  # None for one that cannot speculate
    drafts: list[list[int]]
    context: int
    wait: float = 0.0


class Conductor:
    def __init__(self, tuning: Tuning, drafters: Drafters, outlook: Outlook, tally: Tally) -> None:
        self.tuning = tuning  # another thread may swap it; each round reads it once
        self.drafters = drafters
        self.outlook = outlook
        self.tally = tally
        self.plan: Plan | None = None
        self._requests_opened = 0

    def open(self, tokens: list[int], prompt: int, limit: int) -> Request:
        self._requests_opened += 1
        return Request(self._requests_opened, tokens, prompt, limit)

    def close(self, request: Request) -> None:
        self.drafters.release(request)

    def announce(self, requests: Sequence[Request], batch: int) -> None:
        """Let the drafters read these prompts while the target does, before a batch of `batch`."""
        tuning = self.tuning
        self.drafters.exchange()
        context = _mean_length(requests)
        plan = self.outlook.plan(tuning, requests, batch, context, speculating=batch)
        if plan.kind == "plain":
            return
        for end, group in self._assign(requests, tuning, plan).items():
            # On one device the two prefills would only slow each other.
            if not self.drafters.shares_device(end):
                order = self._order(end, plan, wait=False, branches=False)
                end.sync([(request, 0) for request in group], order, self.drafters.link.now())
        self.drafters.flush()

    def begin(self, batch: Sequence[Request | None], settle: Callable[[], None]) -> Round:
        """Decide the next round. `settle` waits for the last one and hands it to `finish`."""
        tuning = self.tuning
        self.drafters.exchange()
        requests = [request for request in batch if request is not None]
        context = _mean_length(requests)
        self.plan = plan = self.outlook.plan(tuning, requests, len(batch), context, len(requests))
        plain = Round("plain", 1, batch, [[] for _ in batch], context)
        if plan.kind == "plain":
            if plan.probe_every and self.tally.round_number % plan.probe_every == 0:
                settle()
                plain.wait = self._probe(self.outlook.to_probe(requests, tuning), tuning, plan)
            return plain
        settle()
        groups = self._assign([request for request in requests if request.room], tuning, plan)
        if not groups:
            return plain
        kind, wait = self._choose_kind(groups, tuning, plan)
        if kind == "parallel":
            counts = self._counts(requests, plan)
            self._send(groups, lambda request: counts[request.id], plan, wait=False)
        else:
            self._send(groups, lambda request: min(plan.width - 1, request.room), plan, wait=True)
            wait += self.drafters.wait(groups, Stage.READY)
            counts = self._counts(requests, plan)
        drafts = [r.drafts.tokens[: counts[r.id]] if r else [] for r in batch]
        width = self.outlook.width_for(1 + max(map(len, drafts)))
        return Round(kind, width, batch, drafts, context, wait)

    def finish(
        self, done: Round, runs: Sequence[list[int]], verify: float, overhead: float
    ) -> None:
        """Commit each request's accepted drafts and bonus token.

        `verify` is the device's seconds, and `overhead` those for which the host kept it idle.
        """
        self.drafters.exchange()  # so that the drafter's guess of the bonus token is scored too
        acceptance = self.outlook.acceptance
        for request, run in zip(done.requests, runs, strict=True):
            if request is None:
                continue
            if request.chains:
                drafts = request.drafts
                matched = common_prefix(drafts.tokens, run)
                acceptance.score(request.record, drafts.confidence[: len(run)], matched)
            request.commit(run)
        drafted, gained = [len(drafts) for drafts in done.drafts], [len(run) for run in runs]
        self.tally.round_done(done.kind, done.width, drafted, gained, verify, done.wait)
        self.outlook.learn(
            done.kind, done.width, drafted, gained, done.context, verify + overhead, done.wait
        )
        for end in self.drafters.ends:
            end.breaker.end_round()
            if done.kind in ("plain", "parallel"):
                end.pace.did_not_wait()

    def _assign(self, requests: Sequence[Request], tuning: Tuning, plan: Plan) -> Groups:
        return self.drafters.assign(requests, tuning, self.outlook.drafter_is_critical(plan))

    def _choose_kind(self, groups: Groups, tuning: Tuning, plan: Plan) -> tuple[RoundKind, float]:
        if plan.kind == "serial":
            return "serial", 0.0
        wait = 0.0
        if plan.kind == "parallel":
            # Work drafted ahead may yet be usable, so the slower side sets the round's length.
            hopeful = [
                end
                for end, group in groups.items()
                if any(not r.diverged and len(r.drafts.tokens) < plan.width - 1 for r in group)
            ]
            wait = self.drafters.wait(hopeful, Stage.DONE)
        requests = [request for group in groups.values() for request in group]
        rolled_back = sum(not request.chains for request in requests)
        ratio = rolled_back / len(requests)
        self.tally.rollback_ratio.add(ratio)
        if tuning.mode == "hybrid":
            parallel = prefers_parallel(ratio, self.tally.r_star(plan.width))
        elif tuning.mode == "auto" and plan.kind == "ordinary":
            short = sum(len(r.drafts.tokens) < min(plan.width - 1, r.room) for r in requests)
            parallel = not short or not repair_pays(self.outlook.conditions, plan.width, short)
        else:
            parallel = plan.kind == "parallel"
        return ("parallel" if parallel else "ordinary"), wait

    def _counts(self, requests: Sequence[Request], plan: Plan) -> dict[int, int]:
        """How many of each request's drafts go into the pass."""
        outlook = self.outlook
        if plan.expected is None:
            return {r.id: min(len(r.drafts.tokens), plan.width - 1, r.room) for r in requests}
        most = outlook.widths[-1] - 1
        gains = [
            outlook.acceptance.gains(r.record, r.drafts.confidence[: min(most, r.room)])
            for r in requests
        ]
        counts = drafts_to_verify(outlook.conditions, gains, outlook.widths, plan.expected.wait)
        return {request.id: count for request, count in zip(requests, counts, strict=True)}

    def _send(
        self, groups: Groups, verify: Callable[[Request], int], plan: Plan, wait: bool
    ) -> None:
        for end, group in groups.items():
            if end.usable and (wait or not end.busy):
                kept = [(r, verify(r)) for r in group if r.id in end.requests]
                order = self._order(end, plan, wait, branches=True)
                end.sync(kept, order, self.drafters.link.now())
        self.drafters.flush()

    def _probe(self, requests: Sequence[Request], tuning: Tuning, plan: Plan) -> float:
        """Ask for two guesses: the plain round scores the first, and the second times a step.

        Returns the seconds waited.
        """
        groups = self._assign(requests, tuning, plan)
        for end, group in groups.items():
            if not end.busy:
                shared = self.drafters.shares_device(end)
                order = Order(wait=shared, takes_turns=shared)
                end.sync([(request, 2) for request in group], order, self.drafters.link.now())
        self.drafters.flush()
        return self.drafters.wait(filter(self.drafters.shares_device, groups), Stage.READY)

    def _order(self, end: TargetEnd, plan: Plan, wait: bool, branches: bool) -> Order:
        return Order(
            wait=wait,
            ahead=0 if plan.kind == "serial" else plan.width,
            branches=plan.branches if branches else 0,
            floor=self.outlook.floor(plan) if wait else 0.0,
            odds=tuple(self.outlook.acceptance.odds),
            takes_turns=plan.kind == "serial" and self.drafters.shares_device(end),
        )


def _mean_length(requests: Sequence[Request]) -> int:
    return sum(len(request.tokens) for request in requests) // max(1, len(requests))
