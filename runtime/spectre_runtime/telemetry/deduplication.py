"""Tells what is new in a snapshot from what earlier snapshots already held."""

from collections import deque

import msgspec

from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.snapshot import RECENT_EVENTS, Event, Round, Snapshot


class SnapshotDeduplicator:
    def __init__(self) -> None:
        self._started: float | None = None
        self._last_round = -1
        # Events come from several processes, so their times alone do not order them.
        self._events: deque[Event] = deque(maxlen=4 * RECENT_EVENTS)

    def trim(self, snapshot: AnySnapshot) -> AnySnapshot:
        """The snapshot with only the rounds and events not seen before."""
        seen = set(self._events)
        events = [event for event in snapshot.events if event not in seen]
        self._events.extend(events)
        if not isinstance(snapshot, Snapshot):
            return msgspec.structs.replace(snapshot, events=events)
        rounds = self._new_rounds(snapshot)
        return msgspec.structs.replace(snapshot, recent_rounds=rounds, events=events)

    def _new_rounds(self, snapshot: Snapshot) -> list[Round]:
        if snapshot.started != self._started:
            self._started, self._last_round = snapshot.started, -1
        rounds = [each for each in snapshot.recent_rounds if each.number > self._last_round]
        if rounds:
            self._last_round = rounds[-1].number
        return rounds
