"""What every measurement reports, at its end and on the way."""

from typing import Any, Protocol, Self

import msgspec

from spectre_runtime.telemetry.snapshot import DeviceLoad, Snapshot

RESULT_SCHEMA = 1


class Result(msgspec.Struct, kw_only=True):
    schema: int = RESULT_SCHEMA
    complete: bool = False
    time: float
    target: str
    drafters: list[str | None]
    head: bool = False  # the target's head is among the sources
    setup_key: str | None
    devices: list[DeviceLoad]
    dataset: str
    notes: list[str] = []  # anything that makes a figure less trustworthy

    @classmethod
    def about(cls, snapshot: Snapshot, **fields: Any) -> Self:
        return cls(
            time=snapshot.time,
            target=snapshot.target.model,
            drafters=[drafter.model for drafter in snapshot.drafters],
            setup_key=snapshot.setup_key,
            devices=snapshot.devices,
            **fields,
        )

    @property
    def heading(self) -> str:
        sources = ["its head"] * self.head + [m or "an unknown drafter" for m in self.drafters]
        return f"{self.target}, " + (
            f"drafted by {', '.join(sources)}" if sources else "no drafter"
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Progress(Protocol):
    def begin(self, label: str, steps: int) -> None: ...

    def advance(self) -> None: ...

    def finish(self, outcome: str) -> None:
        """The stage is over, and the result so far includes it."""
