"""What a benchmark is asked to do, in which order it does it, and what it reports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise, product

import msgspec

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.cells import Cell, CellKey, Part, Prices
from spectre_runtime.measure.bench.native import NativeUsers
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.datasets.trace import Trace
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import Load
from spectre_runtime.measure.result import Result
from spectre_runtime.measure.stream import Generation

# Another server. It is entered for each run, so it may start one for that load and stop it after.
Baseline = Callable[[Load], AbstractContextManager[Endpoint]]


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    dataset: Dataset
    trace: Trace | None = None  # with one, the dataset only supplies the text
    variants: dict[str, dict[str, str]]  # the changes to the live settings, by label
    baselines: dict[str, Baseline]
    loads: Sequence[Load]
    generation: Generation
    repeats: int = 1
    turns: int = 1  # parts of a run, between which its rivals run theirs
    seed: int = 0
    native: NativeUsers | None = None
    prices: Prices | None = None
    force: bool = False  # measure a server that other clients are using
    tie_tolerance: float | None = None  # None follows the target's dtype

    def __post_init__(self) -> None:
        for load in self.loads:
            least = self.turns * (1 if load.has_arrival_times else load.concurrency)
            if load.requests < least:
                turns = f" in each of {self.turns} turns" if self.turns > 1 else ""
                raise UsageError(
                    f"{load.requests} prompts cannot run {load.label}{turns}. "
                    f"Ask for less, or raise --num-prompts to {least}."
                )

    def schedule(self, native_rates: Sequence[float]) -> Iterator[tuple[CellKey, Part]]:
        """Rivals take turns in going first, so that a machine's drift favours none."""
        for repeat, load in product(range(self.repeats), self.loads):
            edges = [load.requests * turn // self.turns for turn in range(self.turns + 1)]
            for number, (start, end) in enumerate(pairwise(edges), repeat * self.turns):
                part = Part(repeat, range(start, end), self.seed + number)
                for qps in native_rates:
                    rivals = [CellKey(label, load, qps) for label in self.variants]
                    if qps == native_rates[0]:
                        rivals += [CellKey(label, load, 0.0) for label in self.baselines]
                    first = number % len(rivals)
                    yield from ((key, part) for key in rivals[first:] + rivals[:first])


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

    @property
    def has_figures(self) -> bool:
        return bool(self.cells)
