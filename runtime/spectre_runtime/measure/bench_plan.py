"""What a benchmark is asked to do, and what it reports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import msgspec

from spectre_runtime.measure.cells import Cell, Prices
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import Load
from spectre_runtime.measure.native import NativeUsers
from spectre_runtime.measure.stream import Generation
from spectre_runtime.measure.variants import Variant
from spectre_runtime.telemetry.snapshot import Device

BENCH_SCHEMA = 1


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
    seed: int = 0
    baselines: Sequence[Baseline] = ()
    native: NativeUsers | None = None
    prices: Prices | None = None
    tie_tolerance: float | None = None  # None follows the target's dtype


class BenchResult(msgspec.Struct, kw_only=True):
    schema: int = BENCH_SCHEMA
    complete: bool = False
    time: float
    target: str
    drafters: list[str | None]
    setup_key: str | None
    devices: list[Device]
    dataset: str
    max_tokens: int
    temperature: float
    ignore_eos: bool
    seed: int
    native_capacity_qps: float | None = None
    prices: Prices | None = None
    notes: list[str] = []  # anything that makes a figure less trustworthy
    cells: list[Cell] = []
