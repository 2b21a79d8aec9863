"""Plays a recording at the pace at which it was made, or a multiple of it."""

import time
from collections.abc import Callable

from spectre_cli.tui.view import STALE_AFTER_S, FeedState
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.recording import Recording

# An outage shows as stale for a while, and then the replay skips to its end.
LONGEST_SILENCE_S = 10.0
# Keeps keys answering when the machine cannot keep up with the speed asked for.
MOST_AT_ONCE = 1000


class ReplayFeed:
    def __init__(
        self, recording: Recording, speed: float = 1.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._recording = recording
        self._snapshots = iter(recording)
        self._speed = speed
        self._clock = clock
        self._next = next(self._snapshots, None)
        self._taken_at = clock()
        self._shown_time: float | None = None
        self._played_s = 0.0  # of the recording, since the snapshot on show

    def take(self, paused: bool = False) -> list[AnySnapshot]:
        before, self._taken_at = self._taken_at, self._clock()
        if paused:
            return []
        self._played_s += (self._taken_at - before) * self._speed
        due: list[AnySnapshot] = []
        while self._next is not None and len(due) < MOST_AT_ONCE:
            gap = 0.0 if self._shown_time is None else self._next.time - self._shown_time
            wait = min(max(0.0, gap), LONGEST_SILENCE_S)
            if wait > self._played_s:
                return due
            due.append(self._next)
            self._played_s -= wait
            self._shown_time, self._next = self._next.time, next(self._snapshots, None)
        self._played_s = 0.0
        return due

    def state(self) -> FeedState:
        silent, ended = self._played_s > STALE_AFTER_S, self._next is None
        return FeedState(
            source=self._recording.path.name,
            silent_s=int(self._played_s) if silent else None,
            problem="Nothing was recorded at this time." if silent else None,
            activity="replay ended" if ended else f"replay {self._speed:g}×",
            warning=early_end(self._recording),
        )


def early_end(recording: Recording) -> str | None:
    return f"The recording ends early: {recording.flaw}." if recording.flaw else None
