"""Runs a workload under several live settings and servers, interleaved."""

import time
from collections.abc import Callable, Sequence

import msgspec

from spectre_runtime.client import Client
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.answers import TieJudge, compare_answers
from spectre_runtime.measure.bench.cells import CellKey, Run, Turn, build_cells
from spectre_runtime.measure.bench.plan import Baseline, BenchPlan, BenchResult
from spectre_runtime.measure.bench.replay import Replay
from spectre_runtime.measure.bench.schedule import Contender, schedule
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.endpoint import Endpoint, find_endpoint
from spectre_runtime.measure.load import RequestPlan, Traffic, warm_up
from spectre_runtime.measure.progress import Progress
from spectre_runtime.measure.service import summarize
from spectre_runtime.measure.stream import every_turn
from spectre_runtime.measure.takeover import in_use_error, leased_settings, require_idle
from spectre_runtime.telemetry.snapshot import Totals

SETTLE_S = 3.0


class Bench:
    """`result` holds every finished run at any moment, so an interrupt loses only the last."""

    def __init__(self, client: Client, plan: BenchPlan, progress: Progress | None = None) -> None:
        self._client, self._plan, self._progress = client, plan, progress or Progress()
        snapshot, base = client.status(), client.tuning()
        if snapshot.state in ("starting", "stopping"):
            raise UsageError(f"The deployment is {snapshot.state}. Measure it when it is ready.")
        self._tunings = {v.label: v.tuning(base, snapshot.speculation) for v in plan.variants}
        self._off = next((k for k, tuning in self._tunings.items() if tuning.mode == "off"), None)
        self._target = find_endpoint(client.url, client.api_key)
        self._judge = TieJudge(self._target, plan.tie_tolerance)
        self._runs: list[Run] = []
        self.result = BenchResult.about(
            snapshot,
            plan.dataset,
            max_tokens=plan.generation.max_tokens,
            temperature=plan.generation.temperature,
            ignore_eos=plan.generation.ignore_eos,
            seed=plan.seed,
            turns=plan.turns,
            prices=plan.prices,
            trace=plan.trace.name if plan.trace else None,
        )
        self._replay = None
        if plan.trace:
            self._replay = Replay(
                plan.trace,
                plan.dataset.prompts,
                self._target,
                plan.generation.max_tokens,
                snapshot.target.kv_capacity,
            )
            if self._replay.shortened:
                self._note(
                    f"{self._replay.shortened} of the trace's requests were shortened to fit "
                    f"the target's {self._replay.context} tokens."
                )
        if snapshot.state == "degraded":
            self._note("A drafter was out when the benchmark began.")

    def run(self, on_result: Callable[[BenchResult], None] = lambda result: None) -> BenchResult:
        if not self._plan.force:
            require_idle(self._client)
        with leased_settings(self._client):
            warm_up(self._target)
            runs = schedule(self._plan, self._native_rates())
            for number, (contender, key, turn) in enumerate(runs, 1):
                native = f", native {key.native_qps:.3g} req/s" if key.native_qps else ""
                label = f"[{number}/{len(runs)}] {key.variant}, {key.load.label}{native}"
                self._progress.begin(label, len(turn.requests))
                run = self._measure(contender, key, turn)
                self._runs.append(run)
                try:
                    self._compare_answers()
                finally:
                    self.result.cells = build_cells(self._runs, self._off, self._plan.prices)
                    on_result(self.result)
                service = summarize(run.traffic.replies, run.traffic.seconds)
                self._progress.finish(f"{service.tokens_per_s:.2f} tokens/s")
        self.result.complete = True
        on_result(self.result)
        return self.result

    def _native_rates(self) -> list[float]:
        native = self._plan.native
        if native is None:
            return [0.0]
        capacity = native.capacity_qps or 0.0
        if not capacity and any(rate.is_share for rate in native.rates):
            self._progress.begin("The drafter's own capacity", 1)
            capacity = native.measure_capacity().requests_per_s
            self._progress.finish(f"{capacity:.3g} req/s")
        self.result.native_capacity_qps = capacity or None
        return [rate.amount * (capacity if rate.is_share else 1) for rate in native.rates]

    def _measure(self, contender: Contender, key: CellKey, turn: Turn) -> Run:
        if isinstance(contender, Baseline):
            with contender.serve(key.load) as endpoint:
                run = Run(key, self._send(endpoint, key, turn, []), [], turn=turn)
            if not endpoint.is_known_engine:
                self._note(
                    f"{key.variant}: its prefix cache, if it has one, could not be bypassed."
                )
            if self._replay and not endpoint.is_known_engine:
                self._note(f"{key.variant}: its answers may end before the trace's lengths.")
            if any(r.completed and r.counted_tokens is None for r in run.traffic.replies):
                self._note(f"{key.variant}: it reports no usage, so chunks were counted as tokens.")
            return run

        tuning, users = self._tunings[key.variant], self._plan.native
        self._client.set(msgspec.structs.asdict(tuning))
        # Flushing makes lookup forget earlier answers, and waits for requests that were cut off.
        for server in [self._target, *(users.drafters if users else [])]:
            if not server.flush_cache():
                self._note(f"{server.url} was busy before a run, and its cache was not flushed.")
        if tuning.uses_lookup:
            self._note_repeated_text(turn, key.load.trace_speed)
        native = users.traffic(key.native_qps, turn.seed) if users else []
        before = self._client.status().totals
        traffic = self._send(self._target, key, turn, native)
        replies = list(every_turn(traffic.replies))
        received = sum(reply.tokens for reply in replies)
        after = self._totals_reaching(before.tokens + received)
        self._client.set({})  # fails if the lease lapsed, and the run was in another mode
        if after.requests - before.requests > len(replies):
            if not self._plan.force:
                raise in_use_error(self._client.url)
            self._note("The target served other clients during a run.")
        if tuning.mode not in ("off", "auto") and after.accepted == before.accepted:
            self._note(f"{key.variant}: no draft was accepted in a run. See `spectre status`.")
        return Run(key, traffic, native, tuning, (before, after), turn=turn)

    def _note_repeated_text(self, turn: Turn, trace_speed: float | None) -> None:
        if self._plan.trace and trace_speed:
            self._note(
                "A trace's prompts are filled with the dataset's text, which repeats within a run. "
                "Lookup may gain more from that than from real traffic."
            )
        elif len(turn.requests) > len(self._plan.dataset.prompts):
            self._note(
                "Prompts repeat within a run. Each request has a cache salt of its own, so lookup "
                "cannot copy an earlier answer here, though it can for clients that share one."
            )

    def _send(self, endpoint: Endpoint, key: CellKey, turn: Turn, native: list[Traffic]) -> Traffic:
        prompts, plans = self._requests(turn.requests, key.load.trace_speed)
        load = msgspec.structs.replace(key.load, requests=len(prompts))
        traffic = Traffic(endpoint, prompts, self._plan.generation, load, turn.seed, plans=plans)
        traffic.on_reply = lambda reply: self._progress.advance()
        traffic.run(beside=native).require_an_answer()
        return traffic

    def _requests(
        self, numbers: range, trace_speed: float | None
    ) -> tuple[Sequence[Prompt], list[RequestPlan]]:
        if self._replay and trace_speed:
            return self._replay.prompts(numbers), self._replay.plans(numbers, trace_speed)
        conversations = [self._plan.dataset.conversation(number) for number in numbers]
        plans = [RequestPlan(follow_ups=c.follow_ups, category=c.category) for c in conversations]
        return [conversation.prompt for conversation in conversations], plans

    def _totals_reaching(self, tokens: int) -> Totals:
        """A snapshot may be a little older than the last token that a client received."""
        deadline = time.monotonic() + SETTLE_S
        while (totals := self._client.status().totals).tokens < tokens:
            if time.monotonic() > deadline:
                self._note("The target counted fewer tokens than its clients received.")
                break
            time.sleep(0.05)
        return totals

    def _compare_answers(self) -> None:
        """Against the first run of `off` under each load. Sampled answers differ by design."""
        if self._plan.generation.temperature > 0:
            return
        plain = [run for run in reversed(self._runs) if run.key.variant == self._off]
        references = {(run.key.load, run.first_request): run for run in plain}
        for run in self._runs:
            reference = references.get((run.key.load, run.first_request))
            if reference is not None and run is not reference and run.answers is None:
                run.answers = compare_answers(
                    run.traffic.prompts,
                    reference.traffic.replies,
                    run.traffic.replies,
                    self._judge if run.settings else None,  # a baseline's ids may mean other tokens
                    first=run.first_request,
                )

    def _note(self, note: str) -> None:
        if note not in self.result.notes:
            self.result.notes.append(note)
