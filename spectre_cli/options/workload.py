"""From a benchmark's options as typed to its plan."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import cycle

from spectre_cli.deployment.connect import base_url
from spectre_cli.options.bench import BenchOptions
from spectre_cli.options.measure import number_list, split_list
from spectre_cli.reports.workload import remark_on_dataset, remark_on_trace
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.cells import Prices
from spectre_runtime.measure.bench.native import NativeRate, NativeUsers
from spectre_runtime.measure.bench.plan import BenchPlan
from spectre_runtime.measure.bench.replay import MAX_QUESTIONS
from spectre_runtime.measure.dataset import (
    Dataset,
    RowSelection,
    dataset_from,
    locate_dataset,
    read_dataset,
)
from spectre_runtime.measure.datasets import trace as traces
from spectre_runtime.measure.datasets.data_file import open_data
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.measure.load import MAX_IN_FLIGHT, MAX_REQUESTS, Load, warm_up
from spectre_runtime.measure.stream import Generation
from spectre_runtime.telemetry.snapshot import Snapshot
from spectre_runtime.tuning import GAMMA_LIMIT, Tuning

FEWEST_DEFAULT_REQUESTS = 4
DEFAULT_ARRIVAL_S = 20
MAX_TRACE_SPEED = 1e6


def read_plan(options: BenchOptions) -> BenchPlan:
    """Checks every option and reads the files. It needs no server."""
    variants = dict(map(_variant, split_list("--modes", options.modes)))
    _native_rates(options)
    if (options.target_price is None) != (options.draft_price is None):
        raise UsageError("Revenue needs both --target-price and --draft-price.")
    if options.baseline_model and options.baseline_url is None:
        raise UsageError("--baseline-model needs --baseline-url.")
    dataset, trace, loads = _read_files(options)
    remark_on_dataset(dataset)
    generation = Generation(
        options.max_tokens or Generation.max_tokens,
        options.temperature,
        options.ignore_eos,
        options.timeout,
        count_live=True,
    )
    if trace:
        remark_on_trace(trace, loads)
        longest = max(request.output_tokens for request in trace.requests)
        max_tokens = min(longest, options.max_tokens or longest)
        generation = replace(generation, max_tokens=max_tokens, ignore_eos=True)
    return BenchPlan(
        dataset=dataset,
        trace=trace,
        variants=variants,
        baselines={},
        loads=list(dict.fromkeys(loads)),
        generation=generation,
        repeats=options.repeats,
        turns=options.turns,
        seed=options.seed,
        tie_tolerance=options.tie_tolerance,
        force=options.force,
    )


def with_servers(plan: BenchPlan, options: BenchOptions, snapshot: Snapshot) -> BenchPlan:
    """Adds what depends on running servers: the baseline, native traffic and prices."""
    if options.baseline_url is not None:
        url, key = base_url(options.baseline_url), options.baseline_api_key
        warm_up(rival := find_endpoint(url, key, options.baseline_model, "--baseline-api-key"))
        plan = replace(plan, baselines={"baseline": lambda load: nullcontext(rival)})
    rates = _native_rates(options)
    if any(rate.amount for rate in rates):
        urls = [options.native_url] if options.native_url else [d.url for d in snapshot.drafters]
        if not any(urls):
            raise UsageError("The deployment names no drafter's API. Give it with --native-url.")
        key = options.native_api_key or options.api_key
        drafters = [find_endpoint(base_url(u), key, None, "--native-api-key") for u in urls if u]
        capacity = options.native_capacity, options.native_concurrency
        native = NativeUsers(drafters, rates, options.native_max_tokens, *capacity)
        plan = replace(plan, native=native)
    if options.target_price is not None and options.draft_price is not None:
        gpus = sum(device.kind == "gpu" and bool(device.roles) for device in snapshot.devices)
        # On a CPU each model's cores count as a device, as does a drafter on another machine.
        apart = sum(not d.shares_device and (not gpus or d.pid is None) for d in snapshot.drafters)
        prices = Prices(options.target_price, options.draft_price, max(1, gpus) + apart)
        plan = replace(plan, prices=prices)
    return plan


def _variant(text: str) -> tuple[str, dict[str, str]]:
    """The label and the changes to the settings of `ordinary:3` or `auto:lookup=false`."""
    mode, *settings = parts = [part.strip() for part in text.lower().split(":")]
    changes = {"mode": mode}
    for setting in settings:
        name, equals, value = setting.rpartition("=")
        changes[name.strip().replace("-", "_") if equals else "gamma"] = value
    Tuning().changed(changes, GAMMA_LIMIT)
    if mode == "auto" and "gamma" in changes:
        raise UsageError(f"{text!r}: auto chooses its own γ. Use a fixed mode, as in parallel:3.")
    return ":".join(parts), changes


def _native_rates(options: BenchOptions) -> list[NativeRate]:
    texts = split_list("--native-qps", options.native_qps or "0")
    return list(dict.fromkeys(map(_native_rate, texts)))


def _native_rate(text: str) -> NativeRate:
    with suppress(ValueError):
        if 0 <= (amount := float(text.removesuffix("%"))) < math.inf:
            is_share = amount > 0 and text.endswith("%")
            return NativeRate(amount / 100 if is_share else amount, is_share)
    raise UsageError(
        f"--native-qps cannot be {text!r}. Give requests a second, such as 2, "
        "or a share of the drafter's capacity, such as 10%."
    )


def _read_files(options: BenchOptions) -> tuple[Dataset, traces.Trace | None, list[Load]]:
    """A trace may also be given as the dataset. Each file is opened once, as it may be a pipe."""
    column, seed = options.prompt_column, options.seed if options.shuffle else None
    if options.trace:
        speeds, window = _replay_options(options)
        trace = traces.read_trace(options.trace, window)
    else:
        name, path = locate_dataset(options.dataset)
        with open_data(path, "--dataset", column) as file:
            if column or not traces.is_trace(file):
                loads = _dataset_loads(options)
                limit = max(load.requests for load in loads)
                selection = RowSelection(limit, seed, column, options.category_column)
                return dataset_from(file, name, selection), None, loads
            speeds, window = _replay_options(options)
            trace = traces.trace_from(file, window)
    text = read_dataset(
        options.trace and options.dataset, RowSelection(MAX_QUESTIONS, seed, column)
    )
    return text, trace, [Load(requests=len(trace.requests), trace_speed=speed) for speed in speeds]


def _dataset_loads(options: BenchOptions) -> list[Load]:
    if flag := _given(options, "trace_speed", "trace_start", "trace_seconds", "trace_time_unit"):
        raise UsageError(f"{flag} needs --trace.")
    levels = number_list("--concurrency", options.concurrency, 1, MAX_IN_FLIGHT)
    rates = number_list("--request-rate", options.request_rate, 0.001, 1e3)
    levels = levels or ([] if rates else [1])
    wanted = [2 * level for level in levels] + [round(DEFAULT_ARRIVAL_S * rate) for rate in rates]
    counts = number_list("--num-prompts", options.num_prompts, 1, MAX_REQUESTS)
    counts = counts or [options.turns * max(FEWEST_DEFAULT_REQUESTS, count) for count in wanted]
    if len(counts) not in (1, len(wanted)):
        raise UsageError(
            f"--num-prompts has {len(counts)} values for {len(wanted)} loads. "
            "Give one number, or one for each load."
        )
    count = cycle(counts)
    loads = [Load(requests=next(count), concurrency=level) for level in levels]
    return loads + [Load(requests=next(count), rate=rate) for rate in rates]


def _replay_options(options: BenchOptions) -> tuple[list[float], traces.TraceWindow]:
    if flag := _given(options, "concurrency", "request_rate"):
        raise UsageError(f"A trace has its own arrival times. Use --trace-speed instead of {flag}.")
    if options.trace_time_unit not in (None, *traces.TIME_UNITS):
        raise UsageError(f"--trace-time-unit is one of {', '.join(traces.TIME_UNITS)}.")
    speeds = number_list("--trace-speed", options.trace_speed, 0.001, MAX_TRACE_SPEED) or [1.0]
    limits = number_list("--num-prompts", options.num_prompts, 1, MAX_REQUESTS) or [MAX_REQUESTS]
    if len(limits) > 1:
        raise UsageError("With a trace, --num-prompts takes one number.")
    return speeds, traces.TraceWindow(
        start_s=options.trace_start or 0.0,
        seconds=options.trace_seconds,
        limit=limits[0],
        time_unit=options.trace_time_unit,
        category_column=options.category_column,
    )


def _given(options: BenchOptions, *names: str) -> str | None:
    """The flag of the first of these options that was given."""
    flags = (f"--{name}" for name in names if getattr(options, name) is not None)
    return next((flag.replace("_", "-") for flag in flags), None)
