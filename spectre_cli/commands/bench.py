"""`spectre bench`: one workload in several modes, side by side."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from spectre_cli.deployment.connect import ApiKeyOption, JsonOption, UrlOption, base_url, connect
from spectre_cli.options.measure import (
    DatasetOption,
    ForceOption,
    OutputOption,
    PromptColumnOption,
    finite,
    split_list,
    stop_like_ctrl_c,
    writable_output,
)
from spectre_runtime.errors import UsageError


def _option(panel: str, metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, **settings)


def _amount(panel: str, help: str, **settings: Any) -> Any:
    return _option(panel, "X", help, callback=finite, **{"min": 0} | settings)


_LOAD, _BASELINE, _NATIVE = "Workload", "Another server", "The drafter's own traffic"
_TRACE = "Replay a trace"


def bench(
    modes: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="Modes, with a γ or live settings if wanted: off,ordinary:3,auto:lookup=off",
        ),
    ] = "off,auto",
    dataset: DatasetOption = None,
    concurrency: Annotated[
        str | None, _option(_LOAD, "LIST", "Requests at once, such as 1,4,12. Default: 1.")
    ] = None,
    request_rate: Annotated[
        str | None, _option(_LOAD, "LIST", "Poisson arrivals a second, such as 0.5,2.")
    ] = None,
    num_prompts: Annotated[
        str | None,
        _option(_LOAD, "LIST", "Requests in a run: one number, or one for each load."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        _option(_LOAD, "N", "New tokens for each request. Default: 128, or the trace's.", min=1),
    ] = None,
    temperature: Annotated[float, _amount(_LOAD, "Answers are compared only at 0.")] = 0.0,
    ignore_eos: Annotated[
        bool,
        typer.Option("--ignore-eos", help="Always produce --max-tokens.", rich_help_panel=_LOAD),
    ] = False,
    repeats: Annotated[
        int, _option(_LOAD, "N", "Interleaved runs of each cell.", min=1, max=100)
    ] = 1,
    turns: Annotated[
        int, _option(_LOAD, "N", "Parts of a run, which the modes take in turn.", min=1, max=100)
    ] = 1,
    seed: Annotated[
        int, _option(_LOAD, "N", "For arrival times and --shuffle.", min=0, max=2**32)
    ] = 0,
    timeout: Annotated[
        float, _amount(_LOAD, "Seconds of silence after which a request fails.", min=0.1)
    ] = 600.0,
    tie_tolerance: Annotated[
        float | None,
        _amount(_LOAD, "The logit gap that excuses a different answer. Default: by precision."),
    ] = None,
    baseline_url: Annotated[
        str | None, _option(_BASELINE, "URL", "An OpenAI-compatible server to put in the table.")
    ] = None,
    baseline_api_key: Annotated[
        str | None, _option(_BASELINE, "KEY", "Its key.", envvar="SPECTRE_BASELINE_API_KEY")
    ] = None,
    baseline_model: Annotated[
        str | None, _option(_BASELINE, "NAME", "Default: the first that it lists.")
    ] = None,
    native_qps: Annotated[
        str | None,
        _option(_NATIVE, "LIST", "Requests a second, or shares of its capacity: 0,10%,100%."),
    ] = None,
    native_max_tokens: Annotated[int, _option(_NATIVE, "N", "Tokens in each answer.", min=1)] = 32,
    native_capacity: Annotated[
        float | None, _amount(_NATIVE, "Its capacity in requests a second. Default: measured.")
    ] = None,
    native_concurrency: Annotated[
        int, _option(_NATIVE, "N", "Requests at once while measuring capacity.", min=1, max=512)
    ] = 16,
    native_url: Annotated[
        str | None, _option(_NATIVE, "URL", "The drafter's API. Default: as status reports it.")
    ] = None,
    native_api_key: Annotated[
        str | None,
        _option(_NATIVE, "KEY", "Its key. Default: --api-key.", envvar="SPECTRE_NATIVE_API_KEY"),
    ] = None,
    target_price: Annotated[
        float | None, _amount(_NATIVE, "Price of a million of the target's output tokens.")
    ] = None,
    draft_price: Annotated[
        float | None, _amount(_NATIVE, "Price of a million of the drafter's output tokens.")
    ] = None,
    output: OutputOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    as_json: JsonOption = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be sent. Needs no server.")
    ] = False,
    prompt_column: PromptColumnOption = None,
    category_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column to split results by. Default: category."),
    ] = None,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Sample the whole dataset instead of its first rows.")
    ] = False,
    trace: Annotated[
        Path | None,
        _option(_TRACE, "FILE", "Arrival times and lengths: Azure's, Mooncake's or BurstGPT's."),
    ] = None,
    trace_speed: Annotated[
        str | None, _option(_TRACE, "LIST", "Faster or slower, such as 0.5,1,2. Default: 1.")
    ] = None,
    trace_start: Annotated[float | None, _amount(_TRACE, "Seconds of it to skip.")] = None,
    trace_seconds: Annotated[
        float | None, _amount(_TRACE, "Seconds of it to replay. Default: all.", min=0.001)
    ] = None,
    trace_time_unit: Annotated[
        str | None, _option(_TRACE, "UNIT", "s, ms, us or ns. Default: by its column names.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Run a workload in several modes, side by side.

    Modes are switched on the running deployment, and switched back after.
    It exits with 1 if an answer differs from plain decoding's by more than a near tie.
    """
    from spectre_cli.options import bench as bench_options
    from spectre_cli.options.workload import WorkloadOptions, read_workload
    from spectre_cli.reports.delivery import deliver_bench, deliver_preview
    from spectre_cli.reports.workload import remark_on_dataset, remark_on_trace
    from spectre_runtime.measure.bench.native import NativeUsers, parse_native_rate
    from spectre_runtime.measure.bench.plan import Baseline, BenchPlan
    from spectre_runtime.measure.endpoint import find_endpoint
    from spectre_runtime.measure.load import warm_up
    from spectre_runtime.measure.stream import Generation

    variants = bench_options.variants(modes)
    rates = [parse_native_rate(q) for q in split_list("--native-qps", native_qps or "0")]
    if (target_price is None) != (draft_price is None):
        raise UsageError("Revenue needs both --target-price and --draft-price.")
    if baseline_model and baseline_url is None:
        raise UsageError("--baseline-model needs --baseline-url.")
    output = writable_output(output, dataset, trace)
    options = WorkloadOptions(
        dataset=dataset,
        prompt_column=prompt_column,
        category_column=category_column,
        shuffle=shuffle,
        seed=seed,
        concurrency=concurrency,
        request_rate=request_rate,
        num_prompts=num_prompts,
        turns=turns,
        max_tokens=max_tokens,
        trace=trace,
        trace_speed=trace_speed,
        trace_start=trace_start,
        trace_seconds=trace_seconds,
        trace_time_unit=trace_time_unit,
    )
    workload = read_workload(options)
    remark_on_dataset(workload.dataset)
    if workload.trace:
        remark_on_trace(workload.trace, workload.loads)
    if dry_run:
        deliver_preview(workload.preview([variant.label for variant in variants]), as_json)
        return
    client = connect(url, api_key)
    snapshot = client.status()

    baselines = []
    if baseline_url is not None:
        rival = find_endpoint(
            base_url(baseline_url), baseline_api_key, baseline_model, "--baseline-api-key"
        )
        warm_up(rival)
        baselines.append(Baseline("baseline", lambda load: nullcontext(rival)))
    native = None
    if any(rate.amount for rate in rates):
        native = NativeUsers(
            bench_options.drafter_endpoints(snapshot, native_url, native_api_key or api_key),
            list(dict.fromkeys(rates)),
            native_max_tokens,
            native_capacity,
            native_concurrency,
        )
    is_replay = workload.trace is not None
    plan = BenchPlan(
        dataset=workload.dataset,
        trace=workload.trace,
        variants=variants,
        loads=workload.loads,
        generation=Generation(
            workload.max_tokens,
            temperature,
            ignore_eos or is_replay,
            silence_s=timeout,
            count_live=is_replay,
        ),
        repeats=repeats,
        turns=turns,
        seed=seed,
        baselines=baselines,
        native=native,
        prices=bench_options.prices(snapshot, target_price, draft_price),
        tie_tolerance=tie_tolerance,
        force=force,
    )
    stop_like_ctrl_c()
    deliver_bench(client, plan, output, as_json)
