"""Runs one round, from its plan to its committed tokens."""

from collections.abc import Callable, Hashable, Sequence

from spectre_runtime.link.protocol.request import Request
from spectre_runtime.spec.planner.planner import RoundPlan
from spectre_runtime.spec.planner.policy import RoundPolicy
from spectre_runtime.spec.round import Round
from spectre_runtime.spec.sources.pool import SourcePool
from spectre_runtime.spec.sources.remote.pool import DrafterPool
from spectre_runtime.spec.sources.remote.source import ModelSource
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.tuning import Mode, Tuning


class RoundScheduler:
    """A round is `prepare`, `ask`, `collect`, `launched` and `finish`.

    A GPU idles from the end of one pass until `ask` has sent its message, and again from the reply
    until the next launch. All other work is kept out of those two gaps.
    """

    def __init__(
        self, tuning: Tuning, drafters: DrafterPool, policy: RoundPolicy, stats: RoundStats
    ) -> None:
        self.tuning = tuning  # another thread may swap it; each round reads it once
        self.drafters = drafters
        self.policy = policy
        self.stats = stats
        self.plan: RoundPlan | None = None
        self._model = ModelSource(drafters, policy, stats)
        self.sources = SourcePool(self._model, policy)
        self._requests_opened = 0
        self._latest = Round("plain", 1, [], [], 0, tuning=tuning)
        self._has_asked = False  # for the latest round
        self._running: Round | None = None  # launched, and not yet finished
        self._device_waits = False
        self._deferred: list[Callable[[], None]] = []  # until the device is busy again

    @property
    def planned_mode(self) -> Mode:
        """The mode under which `plan` was made."""
        return self._latest.tuning.mode

    def open(
        self, tokens: list[int], prompt_len: int, max_len: int, tenant: Hashable = None
    ) -> Request:
        self._requests_opened += 1
        request = Request(self._requests_opened, tokens, prompt_len, max_len, tenant)
        for source in self.sources.by_id.values():
            source.open(request)
        return request

    def close(self, request: Request) -> None:
        for source in self.sources.by_id.values():
            source.release(request)

    def flush(self) -> None:
        for source in self.sources.by_id.values():
            source.flush()

    def announce(self, requests: Sequence[Request], batch: int) -> None:
        """These requests are about to be prefilled, and will join a batch of `batch`."""
        tuning = self.tuning
        self.drafters.exchange()
        plan = self.policy.plan(tuning, requests, batch, _mean_length(requests), speculating=batch)
        if plan.kind != "plain":
            self._model.send_prompts(requests, tuning, plan)

    def work_ahead(self) -> None:
        """Call once a pass has been launched."""
        if self.tuning.mode != "off":
            for source in self.sources.by_id.values():
                source.work_ahead()

    def begin(self, batch: Sequence[Request | None], settle: Callable[[], None]) -> Round:
        """Decide the next round. `settle` waits for the last one and hands it to `finish`."""
        planned = self.prepare(batch)
        self.ask(planned, settle)
        self.collect(planned)
        self.launched(planned)
        return planned

    def prepare(self, batch: Sequence[Request | None]) -> Round:
        """Plan the next round. The last one may still be on the device."""
        tuning = self.tuning
        if self.planned_mode != tuning.mode:
            self.stats.restart_speedup()
        self.drafters.exchange()
        self.drafters.rebalance()
        requests = [request for request in batch if request is not None]
        context = _mean_length(requests)
        plan = self.policy.plan(tuning, requests, len(batch), context, len(requests))
        no_drafts: list[list[int]] = [[] for _ in batch]
        planned = Round(
            "plain", 1, batch, no_drafts, context, tuning=tuning, plan=plan, speculating=requests
        )
        self._model.prepare(planned)
        self.sources.prepare(planned)
        self._latest, self.plan, self._has_asked = planned, planned.plan, False
        return planned

    def ask(self, planned: Round, settle: Callable[[], None]) -> None:
        """Ask for the drafts that the round must wait for. A second call does nothing."""
        if self._has_asked:
            return
        self._has_asked = True
        self._model.stand_by(planned, self._running, settle)
        if planned.kind == "plain" and not planned.is_flexible:
            return
        self._device_waits = True
        settle()
        self._device_waits = False
        self.sources.ask(planned)
        if planned.kind in ("serial", "ordinary"):
            self._do_deferred()

    def collect(self, planned: Round) -> None:
        """Wait for the drafts, if this kind of round does, and choose those to verify."""
        sources = self.sources
        if planned.kind != "plain" and planned.prepared_ahead and not planned.is_flexible:
            alternatives = sources.alternatives(planned, self._model.is_express)
            sources.collect(planned)
            planned.drafts = self._model.drafts(planned)
            sources.substitute(planned, alternatives)
        elif planned.kind != "plain" or planned.is_flexible:
            sources.collect(planned)
            sources.choose(planned)
            if planned.kind == "plain" and any(planned.drafts):
                planned.kind = "serial"  # drafted after the last commit, though by no drafter
        if not planned.prepared_ahead:
            planned.width = self.policy.width_for(1 + max(map(len, planned.drafts), default=0))
            self._model.draft_ahead(planned)  # on a CPU a launch returns only when its pass ends

    def launched(self, planned: Round) -> None:
        self._running = planned
        if planned.prepared_ahead:
            self._model.draft_ahead(planned)
        self._do_deferred()
        self.work_ahead()

    def finish(
        self, done: Round, runs: Sequence[list[int]], verify: float, overhead: float
    ) -> None:
        """Commit each request's accepted drafts and bonus token.

        `verify` is the device's seconds, and `overhead` those for which the host kept it idle.
        """
        if done is self._running:
            self._running = None
            if self._device_waits:
                self._model.start_express(done, runs)
        self._deferred += [source.committing(done, runs) for source in self.sources.by_id.values()]
        for request, run in zip(done.requests, runs, strict=True):
            if request is not None:
                request.commit(run)
        self._deferred.append(lambda: self._record(done, runs, verify, overhead))
        if not self._device_waits:
            self._do_deferred()

    def _do_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def _record(
        self, done: Round, runs: Sequence[list[int]], verify: float, overhead: float
    ) -> None:
        drafted, gained = [len(drafts) for drafts in done.drafts], [len(run) for run in runs]
        self.stats.round_done(done.kind, done.width, drafted, gained, verify, done.wait)
        self.stats.credit_sources(done.origins, drafted, gained)
        self.stats.totals.lookup_rounds += done.kind != "plain" and not done.asked_model
        wait = done.wait
        if done.is_flexible and not self.policy.is_ragged:  # other rounds hide this overhead
            self.sources.host_overhead.add(overhead)
            wait, overhead = wait + overhead, 0.0
        self.policy.learn(
            done.kind, done.width, drafted, gained, done.context, verify + overhead, wait, overhead
        )


def _mean_length(requests: Sequence[Request]) -> int:
    return sum(len(request.tokens) for request in requests) // max(1, len(requests))
