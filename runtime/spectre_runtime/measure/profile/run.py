"""Sweeps context length, batch size and γ on a running deployment."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.measure.bench.variants import check_width
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.datasets.padding import padded, prompt_length
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.measure.load import Load, Traffic
from spectre_runtime.measure.profile.held_batch import (
    SETTLING_ROUNDS,
    BatchEnded,
    BatchTooLarge,
    HeldBatch,
)
from spectre_runtime.measure.profile.prediction import (
    BreakEven,
    Engine,
    Prediction,
    break_evens,
    predict,
)
from spectre_runtime.measure.progress import Progress
from spectre_runtime.measure.result import Result
from spectre_runtime.measure.stream import Generation
from spectre_runtime.measure.takeover import in_use_error, leased_settings, require_idle
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.telemetry.saved_costs.plausibility import (
    contradictions,
    disagreement_with_rounds,
    fault_in_costs,
    without_disturbed_steps,
)
from spectre_runtime.telemetry.saved_costs.store import save_profile
from spectre_runtime.telemetry.snapshot import Snapshot
from spectre_runtime.telemetry.sweep import SweepPoint
from spectre_runtime.tuning import GAMMA_LIMIT

DEFAULT_GAMMAS = (2, 4, 8)
_OTHER_CLIENTS = "Other clients' requests were in the rounds, so no costs are saved."
REPEATS = 2  # the most times that a load is measured again


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What is None takes a default that suits the device."""

    batches: Sequence[int] | None = None
    gammas: Sequence[int] | None = None
    contexts: Sequence[int] | None = None
    rounds: int | None = None
    output_tokens: int = 128
    force: bool = False  # measure a server that other clients are using


class ProfileResult(Result, kw_only=True):
    sweep: list[SweepPoint] = msgspec.field(default_factory=list)
    predictions: list[Prediction] = msgspec.field(default_factory=list)
    break_even: list[BreakEven] = msgspec.field(default_factory=list)
    costs: Costs | None = None
    saved_to: str | None = None


class Profiler:
    """`result` holds every finished point at any moment."""

    def __init__(
        self, client: Client, dataset: Dataset, sweep: Sweep, progress: Progress | None = None
    ) -> None:
        self._client, self._dataset, self._progress = client, dataset, progress or Progress()
        snapshot = client.status()
        if snapshot.state != "ready":
            raise SpectreError(f"The deployment is {snapshot.state}. Profile it when it is ready.")
        if snapshot.replicas:
            raise UsageError(
                "A profile holds a batch on one scheduler, and this target has several replicas. "
                "Profile it without --dp."
            )
        self._force = sweep.force
        on_gpu = any(device.kind == "gpu" and device.roles for device in snapshot.devices)
        self._loads = _loads(sweep, on_gpu)
        # Only `auto` drafts branches, so it runs last to show how often they hit.
        self._gammas = [1, *_gammas(sweep, client, snapshot), None]
        self._rounds = sweep.rounds or (24 if on_gpu else 6)
        self._output_tokens = sweep.output_tokens
        self._on_gpu = on_gpu
        self._kv_capacity = snapshot.target.kv_capacity
        self._target = find_endpoint(client.url, client.api_key)
        self._context_limit = self._target.call("/v1/models")["data"][0]["max_model_len"]
        self.result = ProfileResult.about(snapshot, dataset)

    def run(self, on_result: Callable[[ProfileResult], None] = lambda _: None) -> ProfileResult:
        result = self.result
        prompts = itertools.cycle(self._dataset.prompts)  # each batch sees other prompts
        try:
            require_idle(self._client)
        except UsageError:
            self._note_other_clients()
        with leased_settings(self._client):
            self._client.set({"lookup": False})  # its drafts would count in the drafter's L and r
            for number, (context, batch) in enumerate(self._loads, 1):
                load = _load_name(context, batch)
                self._progress.begin(f"[{number}/{len(self._loads)}] {load}", len(self._gammas))
                obstacle = self._measure(context, list(itertools.islice(prompts, batch)))
                if obstacle:
                    result.notes.append(f"Skipped {load}: {obstacle}.")
                self._predict(on_result)
                self._progress.finish("skipped" if obstacle else "done")
            for _ in range(REPEATS):
                slow = {(c.slow.context, c.slow.batch) for c in contradictions(result.sweep)}
                for context, batch in sorted(slow):
                    self._measure_again(context, list(itertools.islice(prompts, batch)))
                    self._predict(on_result)
        if not result.sweep:
            raise UsageError(f"{result.notes[-1]} Use a smaller --batch or --context.")
        result.costs, result.complete = without_disturbed_steps(self._client.costs()), True
        if doubt := _reason_not_to_save(result.costs, result.sweep):
            result.notes.append(f"Not saved for `spectre up`: {doubt}")
        elif result.setup_key and _OTHER_CLIENTS not in result.notes:
            result.saved_to = str(save_profile(result.setup_key, result.costs, result.sweep))
        return result

    def _note_other_clients(self) -> None:
        if not self._force:
            raise in_use_error(self._client.url)
        if _OTHER_CLIENTS not in self.result.notes:
            self.result.notes.append(_OTHER_CLIENTS)

    def _predict(self, on_result: Callable[[ProfileResult], None]) -> None:
        result = self.result
        result.predictions = predict(result.sweep, self._engine(), self._output_tokens)
        result.break_even = break_evens(result.predictions)
        if result.sweep:
            on_result(result)

    def _measure_again(self, context: int, prompts: list[Prompt]) -> None:
        """A new point takes the place of the old one if it is faster: disturbances only slow."""
        self._progress.begin(f"[again] {_load_name(context, len(prompts))}", len(self._gammas))
        try:
            self._measure(context, prompts)
        finally:
            best: dict[tuple[int, int, int | None], SweepPoint] = {}
            for point in self.result.sweep:
                key = (point.context, point.batch, point.gamma)
                best[key] = min(best.get(key, point), point, key=lambda p: p.round_ms)
            self.result.sweep = list(best.values())
        self._progress.finish("done")

    def _engine(self) -> Engine:
        snapshot = self._client.status()
        return Engine(
            costs=self._client.costs(),
            widths=snapshot.speculation.widths,
            ragged=not self._on_gpu,
            shared_device=any(drafter.shares_device for drafter in snapshot.drafters),
            link_ms=max((drafter.link_ms or 0.0 for drafter in snapshot.drafters), default=0.0),
            draft_prefill_ms_per_token=max(
                (drafter.prefill_ms_per_token or 0.0 for drafter in snapshot.drafters), default=0.0
            ),
        )

    def _measure(self, context: int, prompts: list[Prompt]) -> str | None:
        """Measure every γ with these prompts as the batch, or say what stood in the way."""
        too_long = f"the prompts leave too little of the context of {self._context_limit} tokens"
        if context >= self._context_limit:
            return too_long
        prompts = padded(self._target, prompts, context)
        lengths = [prompt_length(self._target, prompt) for prompt in prompts]
        room = self._context_limit - max(lengths) - 2 * GAMMA_LIMIT
        if room < self._rounds:
            return too_long
        if self._kv_capacity:
            room = min(room, (self._kv_capacity - sum(lengths)) // len(prompts) - 2 * GAMMA_LIMIT)
        if room < self._rounds:
            return "the batch does not fit the target's KV cache"

        points: list[SweepPoint] = []

        def keep(point: SweepPoint) -> None:
            points.append(point)
            self.result.sweep.append(point)
            self._progress.advance()

        # Rounds go on between two looks at the status, and the faster they are, the more of them.
        max_tokens = (
            2
            * (self._rounds + SETTLING_ROUNDS + 2)
            * sum(gamma or GAMMA_LIMIT // 2 for gamma in self._gammas)
        )
        while remaining := self._gammas[len(points) :]:
            generation = Generation(max_tokens=min(max_tokens, room), ignore_eos=True)
            load = Load(requests=len(prompts), concurrency=len(prompts))
            traffic = Traffic(self._target, prompts, generation, load)
            if not self._target.flush_cache():
                self._note_other_clients()
            try:
                held = HeldBatch(self._client, traffic, context, self._rounds)
                held.measure(remaining, keep, self._note_other_clients)
            except BatchTooLarge:
                return "the target does not run that many requests together"
            except BatchEnded:
                if max_tokens >= room and remaining == self._gammas[len(points) :]:
                    return "the requests ran out of room before every γ was measured"
                max_tokens *= 4
        return None


def _reason_not_to_save(costs: Costs, sweep: list[SweepPoint]) -> str | None:
    if found := contradictions(sweep):
        return f"{found[0].text}, though measured again. Profile it when the machine is idle."
    faults = (disagreement_with_rounds(costs, p.verified_tokens, p.t_target_ms) for p in sweep)
    if fault := fault_in_costs(costs) or next(filter(None, faults), None):
        return f"{fault}. Start it with --remeasure when the machine is idle."
    return None


def _load_name(context: int, batch: int) -> str:
    return f"{batch} at once" + (f", context {context}" if context else "")


def _loads(sweep: Sweep, on_gpu: bool) -> list[tuple[int, int]]:
    contexts = sweep.contexts or ((0, 2048) if on_gpu else (0, 512))
    batches = sweep.batches or ((1, 8, 32, 128) if on_gpu else (1, 4, 12))
    loads = sorted(set(itertools.product(contexts, batches)))
    if on_gpu or sweep.contexts or sweep.batches:
        return loads
    # A CPU would spend longer on this one's prefill than on the rest of the sweep.
    return loads[:-1]


def _gammas(sweep: Sweep, client: Client, snapshot: Snapshot) -> list[int]:
    speculation = snapshot.speculation
    max_gamma = speculation.max_gamma or GAMMA_LIMIT
    if sweep.gammas is None:
        offered = [w for w in speculation.widths or range(max_gamma + 1) if w > 1]
        return sorted({min(offered, key=lambda w: (abs(w - g), -w)) for g in DEFAULT_GAMMAS})
    for gamma in sweep.gammas:
        client.tuning().changed({"gamma": gamma}, max_gamma)
        check_width(gamma, speculation)
    return sorted(set(sweep.gammas))
