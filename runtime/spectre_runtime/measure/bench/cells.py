"""A benchmark's runs, and the table cells that sum up their repeats."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from spectre_runtime.measure.bench.answers import Answers
from spectre_runtime.measure.bench.categories import CategoryFigures, category_figures
from spectre_runtime.measure.load import Load, Traffic
from spectre_runtime.measure.rounds import RoundFigures, Stretch, round_figures
from spectre_runtime.measure.service import Service, summarize
from spectre_runtime.tuning import Tuning


class CellKey(NamedTuple):
    variant: str
    load: Load
    native_qps: float


class Turn(NamedTuple):
    """A part of one repeat."""

    repeat: int
    requests: range  # of the load's
    seed: int


@dataclass
class Run:
    key: CellKey
    traffic: Traffic
    native: list[Traffic]
    settings: Tuning | None = None  # None, like `stretch`, for a baseline server
    stretch: Stretch | None = None
    answers: Answers | None = None
    turn: Turn | None = None  # None for a whole repeat

    @property
    def first_request(self) -> int:
        return self.turn.requests.start if self.turn else 0


class Prices(msgspec.Struct, frozen=True):
    """For a million output tokens, in any one currency."""

    target: float
    draft: float
    devices: int  # that the two services occupy together


class Revenue(msgspec.Struct, kw_only=True):
    """In an hour at the measured throughput."""

    target: float
    drafter: float
    per_device: float
    over_off: float | None = None


class Cell(msgspec.Struct, kw_only=True):
    variant: str
    settings: Tuning | None
    load: Load
    native_qps: float
    tokens_per_s: float  # the median of the repeats
    repeats: list[float]  # tokens a second in each
    spread: float | None  # their range over their median
    over_off: float | None = None
    over_idle_drafter: float | None = None  # the same variant with no native traffic
    service: Service  # of all repeats together, as are the rest
    speculation: RoundFigures | None
    answers: Answers | None
    native: Service | None
    revenue: Revenue | None = None
    categories: dict[str, CategoryFigures] = {}


def build_cells(runs: Sequence[Run], off_label: str | None, prices: Prices | None) -> list[Cell]:
    groups: dict[CellKey, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.key, []).append(run)
    cells = {key: _cell(group, prices) for key, group in groups.items()}
    for key, cell in cells.items():
        unloaded_key = key._replace(native_qps=0.0)
        if key.native_qps and (unloaded := cells.get(unloaded_key)):
            cell.over_idle_drafter = _ratio(cell.tokens_per_s, unloaded.tokens_per_s)
        if off := cells.get(key._replace(variant=off_label or "")):
            cell.over_off = _ratio(cell.tokens_per_s, off.tokens_per_s)
            for name in cell.categories.keys() & off.categories.keys():
                figures, plain = cell.categories[name], off.categories[name]
                figures.over_off = _ratio(figures.request_tokens_per_s, plain.request_tokens_per_s)
            if cell.revenue and off.revenue:
                cell.revenue.over_off = _ratio(cell.revenue.per_device, off.revenue.per_device)
    return list(cells.values())


def _cell(runs: Sequence[Run], prices: Prices | None) -> Cell:
    first = runs[0]
    repeats: dict[int, list[Run]] = {}
    for number, run in enumerate(runs):
        repeats.setdefault(run.turn.repeat if run.turn else number, []).append(run)
    speeds = [_service(turns).tokens_per_s for turns in repeats.values()]
    median = statistics.median(speeds)
    service = _service(runs)
    native_replies = [reply for run in runs for users in run.native for reply in users.replies]
    native = summarize(native_replies, service.seconds) if first.native else None
    stretches = [run.stretch for run in runs if run.stretch]
    return Cell(
        variant=first.key.variant,
        settings=first.settings,
        load=first.key.load,
        native_qps=first.key.native_qps,
        tokens_per_s=median,
        repeats=speeds,
        spread=_ratio(max(speeds) - min(speeds), median) if len(speeds) > 1 else None,
        service=service,
        speculation=round_figures(stretches) if stretches else None,
        answers=_pooled([run.answers for run in runs if run.answers]),
        native=native,
        revenue=_revenue(median, native, prices) if prices and stretches else None,
        categories=category_figures([reply for run in runs for reply in run.traffic.replies]),
    )


def _service(runs: Sequence[Run]) -> Service:
    replies = [reply for run in runs for reply in run.traffic.replies]
    return summarize(replies, sum(run.traffic.seconds for run in runs))


def _pooled(compared: Sequence[Answers]) -> Answers | None:
    differences = [difference for answers in compared for difference in answers.differences]
    return Answers(sum(answers.equal for answers in compared), differences) if compared else None


def _revenue(tokens_per_s: float, native: Service | None, prices: Prices) -> Revenue:
    millions_an_hour = 3600 / 1e6
    target = tokens_per_s * millions_an_hour * prices.target
    drafter = native.tokens_per_s * millions_an_hour * prices.draft if native else 0.0
    return Revenue(target=target, drafter=drafter, per_device=(target + drafter) / prices.devices)


def _ratio(value: float, reference: float) -> float | None:
    return value / reference if reference else None
