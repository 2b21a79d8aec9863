"""The options of `spectre bench`, as typed. Each field is a flag of that name."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from spectre_cli.deployment.connect import ApiKeyOption, JsonOption, UrlOption
from spectre_cli.options.measure import (
    DatasetOption,
    ForceOption,
    OutputOption,
    PromptColumnOption,
    option,
)

_general = partial(option, None)
_load = partial(option, "Workload")
_baseline = partial(option, "Another server")
_native = partial(option, "The drafter's own traffic")
_trace = partial(option, "Replay a trace")

_MODES = "Modes, with a γ or live settings if wanted: off,ordinary:3,auto:lookup=off"


@dataclass(frozen=True)
class BenchOptions:
    modes: Annotated[str, _general("LIST", _MODES)] = "off,auto"
    dataset: DatasetOption = None
    concurrency: Annotated[
        str | None, _load("LIST", "Requests at once, such as 1,4,12. Default: 1.")
    ] = None
    request_rate: Annotated[
        str | None, _load("LIST", "Poisson arrivals a second, such as 0.5,2.")
    ] = None
    num_prompts: Annotated[
        str | None, _load("LIST", "Requests in a run: one number, or one for each load.")
    ] = None
    max_tokens: Annotated[
        int | None, _load("N", "New tokens for each request. Default: 128, or the trace's.", min=1)
    ] = None
    temperature: Annotated[float, _load("X", "Answers are compared only at 0.", min=0)] = 0.0
    ignore_eos: Annotated[bool, _load("", "Always produce --max-tokens.", "--ignore-eos")] = False
    repeats: Annotated[int, _load("N", "Interleaved runs of each cell.", min=1, max=100)] = 1
    turns: Annotated[
        int, _load("N", "Parts of a run, which the modes take in turn.", min=1, max=100)
    ] = 1
    seed: Annotated[int, _load("N", "For arrival times and --shuffle.", min=0, max=2**32)] = 0
    timeout: Annotated[
        float, _load("X", "Seconds of silence after which a request fails.", min=0.1)
    ] = 600.0
    tie_tolerance: Annotated[
        float | None,
        _load("X", "The logit gap that excuses a different answer. Default: by precision.", min=0),
    ] = None
    baseline_url: Annotated[
        str | None, _baseline("URL", "An OpenAI-compatible server to put in the table.")
    ] = None
    baseline_api_key: Annotated[
        str | None, _baseline("KEY", "Its key.", envvar="SPECTRE_BASELINE_API_KEY")
    ] = None
    baseline_model: Annotated[str | None, _baseline("NAME", "Default: the first it lists.")] = None
    native_qps: Annotated[
        str | None, _native("LIST", "Requests a second, or shares of its capacity: 0,10%,100%.")
    ] = None
    native_max_tokens: Annotated[int, _native("N", "Tokens in each answer.", min=1)] = 32
    native_capacity: Annotated[
        float | None, _native("X", "Its capacity in requests a second. Default: measured.", min=0)
    ] = None
    native_concurrency: Annotated[
        int, _native("N", "Requests at once while measuring capacity.", min=1, max=512)
    ] = 16
    native_url: Annotated[str | None, _native("URL", "Its API. Default: as in status.")] = None
    native_api_key: Annotated[
        str | None, _native("KEY", "Its key. Default: --api-key.", envvar="SPECTRE_NATIVE_API_KEY")
    ] = None
    target_price: Annotated[
        float | None, _native("X", "Price of a million of the target's output tokens.", min=0)
    ] = None
    draft_price: Annotated[
        float | None, _native("X", "Price of a million of the drafter's output tokens.", min=0)
    ] = None
    output: OutputOption = None
    url: UrlOption = None
    api_key: ApiKeyOption = None
    as_json: JsonOption = False
    dry_run: Annotated[
        bool, _general("", "Show what would be sent. Needs no server.", "--dry-run")
    ] = False
    prompt_column: PromptColumnOption = None
    category_column: Annotated[
        str | None, _general("NAME", "The column to split results by. Default: category.")
    ] = None
    shuffle: Annotated[
        bool, _general("", "Sample the whole dataset instead of its first rows.", "--shuffle")
    ] = False
    trace: Annotated[
        Path | None, _trace("FILE", "Arrival times and lengths: Azure's, Mooncake's or BurstGPT's.")
    ] = None
    trace_speed: Annotated[
        str | None, _trace("LIST", "Faster or slower, such as 0.5,1,2. Default: 1.")
    ] = None
    trace_start: Annotated[float | None, _trace("X", "Seconds of it to skip.", min=0)] = None
    trace_seconds: Annotated[
        float | None, _trace("X", "Seconds of it to replay. Default: all.", min=0.001)
    ] = None
    trace_time_unit: Annotated[
        str | None, _trace("UNIT", "s, ms, us or ns. Default: by its column names.")
    ] = None
    force: ForceOption = False
