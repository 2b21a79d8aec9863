"""Joins a source of snapshots to an output: the screen, one frame, or JSON."""

import os
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from spectre_cli.reports.printing import say, stderr, stdout
from spectre_cli.tui.feed import Feed
from spectre_cli.tui.headless import follow, print_frame, print_json_lines
from spectre_cli.tui.live import LiveFeed
from spectre_cli.tui.replay import ReplayFeed, early_end
from spectre_cli.tui.view import WINDOWS, Controls
from spectre_runtime.client import Client
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.recording import Recording, RecordingWriter


@dataclass(frozen=True)
class Output:
    once: bool
    as_json: bool

    @property
    def is_screen(self) -> bool:
        return not (self.once or self.as_json) and sys.stdout.isatty() and sys.stdin.isatty()


def controls_for_terminal(window: str, ascii_only: bool) -> Controls:
    return Controls(
        window_s=WINDOWS[window],
        ascii_only=ascii_only or not stdout.encoding.startswith("utf"),
        colour=not os.environ.get("NO_COLOR"),
    )


def play(path: Path, speed: float, controls: Controls, output: Output) -> None:
    recording = Recording(path)
    if output.is_screen:
        _show(ReplayFeed(recording, speed), controls)
        return
    _print(recording, path.name, controls, output)
    if warning := early_end(recording):
        say(warning, to=stderr)


def watch(
    client: Client, record: Path | None, read_only: bool, controls: Controls, output: Output
) -> None:
    writer = RecordingWriter(record) if record else None
    if output.once or not (output.is_screen or output.as_json or writer):
        with closing(writer) if writer else nullcontext():
            snapshot = client.any_status()
            if writer:
                writer.write(snapshot)
        _print([snapshot], client.url, controls, output)
        return
    with LiveFeed(client, writer) as feed, suppress(KeyboardInterrupt):
        if output.is_screen:
            _show(feed, controls, None if read_only else client)
        elif output.as_json:
            print_json_lines(follow(feed))
        else:
            say(f"Recording {client.url} to {record}. Stop with Ctrl-C.", to=stderr)
            deque(follow(feed), maxlen=0)
    if feed.recording_error:
        raise feed.recording_error


def _print(
    snapshots: Iterable[AnySnapshot], source: str, controls: Controls, output: Output
) -> None:
    if output.as_json:
        print_json_lines(deque(snapshots, maxlen=1) if output.once else snapshots)
    else:
        print_frame(snapshots, source, controls)


def _show(feed: Feed, controls: Controls, client: Client | None = None) -> None:
    """Without a client, no key changes the server."""
    # Textual takes a moment to import, and scripts do not need it.
    from spectre_cli.tui.app import MonitorApp

    set_mode = (lambda mode: client.set({"mode": mode})) if client else None
    app = MonitorApp(feed, controls, set_mode, client)
    if error := app.run(mouse=False):
        raise error
    if app.return_code:
        sys.exit(app.return_code)
