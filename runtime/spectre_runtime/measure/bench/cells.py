"""A benchmark's runs, and the table cells that sum up their repeats."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from spectre_runtime.measure.bench.answers import Answers, Difference
from spectre_runtime.measure.load import Load, Traffic
from spectre_runtime.measure.rounds import RoundFigures, ratio, round_figures
from spectre_runtime.measure.service import Percentiles, Service, summarize
from spectre_runtime.measure.stream import Reply, every_turn
from spectre_runtime.telemetry.snapshot import Totals
from spectre_runtime.tuning import Tuning

Key = TypeVar("Key")
Item = TypeVar("Item")


class CellKey(NamedTuple):
    variant: str
    load: Load
    native_qps: float


class Part(NamedTuple):
    """Of one repeat, which `--turns` splits."""

    repeat: int
    requests: range  # of the load's
    seed: int


@dataclass
class BenchRun:
    key: CellKey
    part: Part
    traffic: Traffic
    native: list[Traffic] = field(default_factory=list)
    settings: Tuning | None = None  # None, like `gained`, for a baseline server
    gained: Totals | None = None  # by the target's counters during the run
    answers: Answers | None = None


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


class CategoryFigures(msgspec.Struct, kw_only=True):
    completed: int
    output_tokens: int
    # Categories share their batches, so this is one request's speed and not a throughput.
    request_tokens_per_s: float
    over_off: float | None = None
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None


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
    # By the target's counters during this cell's runs. Unknown for a baseline.
    cache_hit_rate: float | None = None  # share of prompt tokens that the prefix cache held
    retractions: int | None = None

    @property
    def own_differences(self) -> list[Difference]:
        """A baseline's do not count, since another engine rounds differently."""
        return self.answers.differences if self.answers and self.settings else []


def build_cells(
    runs: Sequence[BenchRun], off_label: str | None, prices: Prices | None
) -> list[Cell]:
    cells = {key: _cell(group, prices) for key, group in _groups(runs, lambda r: r.key).items()}
    for key, cell in cells.items():
        if key.native_qps and (unloaded := cells.get(key._replace(native_qps=0.0))):
            cell.over_idle_drafter = ratio(cell.tokens_per_s, unloaded.tokens_per_s)
        if off := cells.get(key._replace(variant=off_label or "")):
            cell.over_off = ratio(cell.tokens_per_s, off.tokens_per_s)
            for name in cell.categories.keys() & off.categories.keys():
                figures, plain = cell.categories[name], off.categories[name]
                figures.over_off = ratio(figures.request_tokens_per_s, plain.request_tokens_per_s)
            if cell.revenue and off.revenue:
                cell.revenue.over_off = ratio(cell.revenue.per_device, off.revenue.per_device)
    return list(cells.values())


def _cell(runs: Sequence[BenchRun], prices: Prices | None) -> Cell:
    first, service = runs[0], _service(runs)
    speeds = [_service(r).tokens_per_s for r in _groups(runs, lambda r: r.part.repeat).values()]
    median = statistics.median(speeds)
    native_replies = [reply for run in runs for users in run.native for reply in users.replies]
    native = summarize(native_replies, service.seconds) if first.native else None
    gains = [run.gained for run in runs if run.gained]
    gained = sum(gains, Totals())
    compared = [run.answers for run in runs if run.answers]
    differences = [difference for answers in compared for difference in answers.differences]
    completed = (reply for run in runs for reply in run.traffic.replies if reply.completed)
    categories = _groups(completed, lambda reply: reply.category)
    return Cell(
        **first.key._asdict(),
        settings=first.settings,
        tokens_per_s=median,
        repeats=speeds,
        spread=ratio(max(speeds) - min(speeds), median) if len(speeds) > 1 else None,
        service=service,
        speculation=round_figures(gained) if gains else None,
        answers=Answers(sum(each.equal for each in compared), differences) if compared else None,
        native=native,
        revenue=_revenue(median, native, prices) if prices and gains else None,
        categories={name: _category(categories[name]) for name in sorted(filter(None, categories))},
        cache_hit_rate=gained.cache_hit_rate,
        retractions=gained.retractions if gains else None,
    )


def _service(runs: Sequence[BenchRun]) -> Service:
    replies = [reply for run in runs for reply in run.traffic.replies]
    return summarize(replies, sum(run.traffic.seconds for run in runs))


def _category(replies: list[Reply]) -> CategoryFigures:
    seconds = sum(r.ended - r.sent for r in every_turn(replies) if r.ended and r.completed)
    service = summarize(replies, seconds)
    return CategoryFigures(
        completed=service.completed,
        output_tokens=service.output_tokens,
        request_tokens_per_s=service.tokens_per_s,
        ttft_ms=service.ttft_ms,
        tpot_ms=service.tpot_ms,
    )


def _revenue(tokens_per_s: float, native: Service | None, prices: Prices) -> Revenue:
    millions_an_hour = 3600 / 1e6
    target = tokens_per_s * millions_an_hour * prices.target
    drafter = native.tokens_per_s * millions_an_hour * prices.draft if native else 0.0
    return Revenue(target=target, drafter=drafter, per_device=(target + drafter) / prices.devices)


def _groups(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
