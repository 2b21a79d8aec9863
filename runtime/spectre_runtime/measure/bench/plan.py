"""What a benchmark is asked to do, and what it reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import msgspec

from spectre_runtime.measure.bench.cells import Cell, Prices
from spectre_runtime.measure.bench.native import NativeUsers
from spectre_runtime.measure.bench.variants import Variant
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.datasets.trace import Trace
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import Load
from spectre_runtime.measure.result import Result
from spectre_runtime.measure.stream import Generation


@dataclass(frozen=True)
class Baseline:
    """Another server in the same table. `serve` wraps each run, so it may start and stop one."""

    label: str
    serve: Callable[[Load], AbstractContextManager[Endpoint]]


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    dataset: Dataset
    variants: Sequence[Variant]
    loads: Sequence[Load]
    generation: Generation = field(default_factory=Generation)
    repeats: int = 1
    turns: int = 1  # parts of a run, between which its rivals run theirs
    seed: int = 0
    baselines: Sequence[Baseline] = ()
    native: NativeUsers | None = None
    prices: Prices | None = None
    force: bool = False  # measure a server that other clients are using
    tie_tolerance: float | None = None  # None follows the target's dtype
    trace: Trace | None = None  # for loads with a `trace_speed`; the dataset then supplies the text


class BenchResult(Result, kw_only=True):
    max_tokens: int
    temperature: float
    ignore_eos: bool
    seed: int
    turns: int = 1
    native_capacity_qps: float | None = None
    prices: Prices | None = None
    cells: list[Cell] = msgspec.field(default_factory=list)
    trace: str | None = None
