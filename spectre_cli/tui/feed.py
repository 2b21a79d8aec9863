"""Where the dashboard's snapshots come from: a server, or a recording."""

from typing import Protocol

from spectre_cli.tui.view import Link
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot


class Feed(Protocol):
    def take(self, paused: bool = False) -> list[AnySnapshot]:
        """The snapshots since the last call. It does not wait."""

    def link(self) -> Link: ...
