"""From a benchmark's options as typed to its prompts, its trace and its loads."""

from dataclasses import dataclass, replace
from pathlib import Path

from spectre_cli.options import bench as bench_options
from spectre_cli.options.measure import number_list
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.preview import Preview, preview_dataset, preview_trace
from spectre_runtime.measure.bench.schedule import split_requests
from spectre_runtime.measure.dataset import (
    Dataset,
    Selection,
    dataset_from,
    locate_dataset,
    read_dataset,
)
from spectre_runtime.measure.datasets.data_file import open_data
from spectre_runtime.measure.datasets.trace import (
    TIME_UNITS,
    Trace,
    TraceWindow,
    is_trace,
    read_trace,
    trace_from,
)
from spectre_runtime.measure.datasets.trace_prompts import MAX_QUESTIONS
from spectre_runtime.measure.load import MAX_REQUESTS, Load

DEFAULT_MAX_TOKENS = 128
MAX_TRACE_SPEED = 1e6


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions:
    """Named as on the command line."""

    dataset: Path | None
    prompt_column: str | None
    category_column: str | None
    shuffle: bool
    seed: int
    concurrency: str | None
    request_rate: str | None
    num_prompts: str | None
    turns: int
    max_tokens: int | None
    trace: Path | None
    trace_speed: str | None
    trace_start: float | None
    trace_seconds: float | None
    trace_time_unit: str | None


@dataclass(frozen=True)
class Workload:
    options: WorkloadOptions
    dataset: Dataset
    loads: list[Load]
    trace: Trace | None = None

    @property
    def max_tokens(self) -> int:
        if self.trace is None:
            return self.options.max_tokens or DEFAULT_MAX_TOKENS
        longest = max(request.output_tokens for request in self.trace.requests)
        return min(longest, self.options.max_tokens or longest)

    def preview(self, modes: list[str]) -> Preview:
        if self.trace:
            return preview_trace(self.trace, self.dataset, modes, self.loads, self.max_tokens)
        source, kept = self.dataset.source, len(self.dataset.prompts)
        prompts = source.prompts if source and self.options.num_prompts is None else kept
        return preview_dataset(self.dataset, modes, self.loads, prompts)


def read_workload(options: WorkloadOptions) -> Workload:
    """A trace may also be given as the dataset. Each file is opened once, as it may be a pipe."""
    selection = Selection(
        shuffle_seed=options.seed if options.shuffle else None, prompt_column=options.prompt_column
    )
    if options.trace:
        speeds, window = _replay_options(options)
        trace = read_trace(options.trace, window)
    else:
        name, path = locate_dataset(options.dataset)
        with open_data(path, options.prompt_column) as file:
            if options.prompt_column or not is_trace(file):
                loads = _dataset_loads(options)
                limit = max(load.requests for load in loads)
                selection = replace(selection, limit=limit, category_column=options.category_column)
                return Workload(options, dataset_from(file, name, selection), loads)
            speeds, window = _replay_options(options)
            trace = trace_from(file, window)
    loads = [Load(requests=len(trace.requests), trace_speed=speed) for speed in speeds]
    split_requests(loads[0], options.turns)
    text_file = options.dataset if options.trace else None
    dataset = read_dataset(text_file, replace(selection, limit=MAX_QUESTIONS))
    return Workload(options, dataset, loads, trace)


def _dataset_loads(options: WorkloadOptions) -> list[Load]:
    if flag := _given(options, "trace_speed", "trace_start", "trace_seconds", "trace_time_unit"):
        raise UsageError(f"{flag} needs --trace.")
    return bench_options.loads(
        options.concurrency, options.request_rate, options.num_prompts, options.turns
    )


def _replay_options(options: WorkloadOptions) -> tuple[list[float], TraceWindow]:
    if flag := _given(options, "concurrency", "request_rate"):
        raise UsageError(f"A trace has its own arrival times. Use --trace-speed instead of {flag}.")
    if options.trace_time_unit not in (None, *TIME_UNITS):
        raise UsageError(f"--trace-time-unit is one of {', '.join(TIME_UNITS)}.")
    speeds = number_list("--trace-speed", options.trace_speed or "1", 0.001, MAX_TRACE_SPEED)
    limits = number_list("--num-prompts", options.num_prompts or str(MAX_REQUESTS), 1, MAX_REQUESTS)
    if len(limits) > 1:
        raise UsageError("With a trace, --num-prompts takes one number.")
    window = TraceWindow(
        start_s=options.trace_start or 0.0,
        seconds=options.trace_seconds,
        limit=limits[0],
        time_unit=options.trace_time_unit,
        category_column=options.category_column,
    )
    return list(dict.fromkeys(speeds)), window


def _given(options: WorkloadOptions, *names: str) -> str | None:
    """The flag of the first of these options that was given."""
    flags = (f"--{name}" for name in names if getattr(options, name) is not None)
    return next((flag.replace("_", "-") for flag in flags), None)
