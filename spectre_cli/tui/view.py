"""Everything that one frame is drawn from."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, Protocol, TypeVar

from spectre_cli.tui.history import ChartPoint, History
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot

WINDOWS = {"1m": 60, "5m": 300, "15m": 900, "1h": 3600}
STALE_AFTER_S = 4.0

Shown = TypeVar("Shown", bound=AnySnapshot, covariant=True)


@dataclass(frozen=True)
class FeedState:
    source: str
    silent_s: int | None = None  # set once the figures are stale
    problem: str | None = None  # why nothing comes
    activity: str | None = None  # recording or replaying, in a few words
    warning: str | None = None  # about the recording


class SnapshotFeed(Protocol):
    """Where snapshots come from: a server, or a recording."""

    def take(self, paused: bool = False) -> list[AnySnapshot]:
        """The snapshots since the last call. It does not wait."""

    def state(self) -> FeedState: ...


@dataclass(frozen=True)
class Controls:
    """What options and keys have chosen."""

    window_s: int = WINDOWS["1m"]
    ascii_only: bool = False
    read_only: bool = False
    paused: bool = False
    zoom: int | None = None  # the number of the panel that fills the screen
    notice: str | None = None  # the answer to the last key


class View(Generic[Shown]):
    """The latest snapshot, and the points of the chosen window."""

    def __init__(self, now: Shown, history: History, controls: Controls) -> None:
        self.now, self.history, self.controls = now, history, controls
        self._times = [point.time for point in history.points]
        self._window = history.points[bisect_right(self._times, now.time - controls.window_s) :]
        self.gains = total_gains(self._window)
        self._columns: dict[int, list[Sequence[ChartPoint]]] = {}

    def columns(self, width: int) -> list[Sequence[ChartPoint]]:
        """The window's points in `width` equal stretches of time, oldest first."""
        if width not in self._columns:
            step = self.controls.window_s / max(1, width)
            # Edges at whole multiples of the step keep a chart from shimmering as it scrolls.
            last = math.ceil(self.now.time / step)
            edges = [(last - n) * step for n in range(width, -1, -1)]
            self._columns[width] = [self._between(*pair) for pair in pairwise(edges)]
        return self._columns[width]

    def series(self, name: str, width: int) -> list[float | None]:
        """A figure's mean in each column."""
        known = (_known(name, column) for column in self.columns(width))
        return [sum(values) / len(values) if values else None for values in known]

    def peak(self, name: str) -> float | None:
        return max(_known(name, self._window), default=None)

    def _between(self, start: float, end: float) -> Sequence[ChartPoint]:
        points = self.history.points
        first, after = bisect_right(self._times, start), bisect_right(self._times, end)
        if first < after:
            return points[first:after]
        # A column narrower than a poll shows the point that covers its time.
        return [p for p in points[first : first + 1] if p.time - p.gains.get("seconds", 0) < end]


def total_gains(points: Sequence[ChartPoint]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for point in points:
        for name, gain in point.gains.items():
            totals[name] += gain
    return totals


def _known(name: str, points: Sequence[ChartPoint]) -> list[float]:
    return [value for point in points if (value := point.figures.get(name)) is not None]
