"""Everything that one frame is drawn from."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.history import History, Sample
from spectre_runtime.telemetry.snapshot import Event, Round, Snapshot

WINDOWS = {"1m": 60, "5m": 300, "15m": 900, "1h": 3600}
STALE_AFTER_S = 4.0


@dataclass(frozen=True)
class Link:
    """How a feed stands with its source."""

    source: str
    silent_s: int | None = None  # set once the figures are stale
    problem: str | None = None  # why nothing comes
    activity: str | None = None  # recording or replaying, in a few words
    warning: str | None = None  # about the recording


@dataclass(frozen=True)
class Controls:
    """What options and keys have chosen."""

    window_s: int = WINDOWS["1m"]
    ascii_only: bool = False
    colour: bool = True
    read_only: bool = False
    paused: bool = False
    zoom: int | None = None  # the number of the panel that fills the screen
    notice: str | None = None  # the answer to the last key


@dataclass(frozen=True)
class Past:
    """A history as it stood at one moment, so that a paused screen can still be redrawn."""

    latest: AnySnapshot | None
    samples: Sequence[Sample]
    rounds: Sequence[Round]
    events: Sequence[Event]

    @classmethod
    def of(cls, history: History) -> "Past":
        events = sorted(history.events, key=lambda event: event.time)
        return cls(history.latest, list(history.samples), list(history.rounds), events)


@dataclass
class AnyView:
    now: AnySnapshot
    past: Past
    controls: Controls
    _columns: dict[int, list[Sequence[Sample]]] = field(default_factory=dict)

    @cached_property
    def window(self) -> Sequence[Sample]:
        return self.past.samples[
            bisect_right(self._times, self.now.time - self.controls.window_s) :
        ]

    def columns(self, width: int) -> list[Sequence[Sample]]:
        """The window's samples in `width` equal stretches of time, oldest first."""
        if width not in self._columns:
            step = self.controls.window_s / max(1, width)
            # Edges at whole multiples of the step keep a chart from shimmering as it scrolls.
            last = math.ceil(self.now.time / step)
            edges = [(last - n) * step for n in range(width, -1, -1)]
            self._columns[width] = [self._between(*pair) for pair in pairwise(edges)]
        return self._columns[width]

    def series(self, width: int, read: Callable[[Sample], float | None]) -> list[float | None]:
        """A figure's mean in each column."""
        known = ([v for v in map(read, column) if v is not None] for column in self.columns(width))
        return [sum(values) / len(values) if values else None for values in known]

    def peak(self, read: Callable[[Sample], float | None]) -> float | None:
        return max((value for value in map(read, self.window) if value is not None), default=None)

    @cached_property
    def _times(self) -> list[float]:
        return [sample.time for sample in self.past.samples]

    def _between(self, start: float, end: float) -> Sequence[Sample]:
        samples = self.past.samples
        first, after = bisect_right(self._times, start), bisect_right(self._times, end)
        if first < after:
            return samples[first:after]
        # A column narrower than a poll shows the sample that covers its time.
        return [each for each in samples[first : first + 1] if each.time - each.work.seconds < end]


@dataclass
class View(AnyView):
    now: Snapshot


@dataclass
class DrafterView(AnyView):
    now: DrafterSnapshot
