"""Joins a source of snapshots to an output: the screen, one frame, or JSON."""

import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from functools import reduce
from pathlib import Path

import msgspec
from rich.segment import SegmentLines

from spectre_cli.reports.printing import say, stderr, stdout
from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.history import History
from spectre_cli.tui.live import LiveFeed
from spectre_cli.tui.replay import ReplayFeed, early_end
from spectre_cli.tui.view import Controls, FeedState, SnapshotFeed
from spectre_runtime.client import Client
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.recording import Recording, RecordingWriter

CHECK_S = 0.25
LEAST_SIZE = (80, 24)
WIDEST_STILL = 100


def play(path: Path, speed: float, controls: Controls, once: bool, as_json: bool) -> None:
    recording = Recording(path)
    if _is_terminal() and not (once or as_json):
        _show(ReplayFeed(recording, speed), controls)
        return
    snapshots = deque(recording, maxlen=1) if once and as_json else recording
    _print(snapshots, path.name, controls, as_json)
    if warning := early_end(recording):
        say(warning, to=stderr)


def watch(
    client: Client, record: Path | None, controls: Controls, once: bool, as_json: bool
) -> None:
    writer = RecordingWriter(record) if record else None
    if once or not (_is_terminal() or as_json or writer):
        with closing(writer) if writer else nullcontext():
            snapshot = client.any_status()
            if writer:
                writer.write(snapshot)
        _print([snapshot], client.url, controls, as_json)
        return
    with LiveFeed(client, writer) as feed, suppress(KeyboardInterrupt):
        if as_json:
            _print(follow(feed), client.url, controls, as_json)
        elif _is_terminal():
            _show(feed, controls, None if controls.read_only else client)
        else:
            say(f"Recording {client.url} to {record}. Stop with Ctrl-C.", to=stderr)
            deque(follow(feed), maxlen=0)
    if feed.recording_error:
        raise feed.recording_error


def follow(feed: LiveFeed) -> Iterator[AnySnapshot]:
    """Snapshots until interrupted. Outages are told on standard error, once each."""
    was_down = False
    while True:
        yield from feed.take()
        if feed.recording_error:
            raise feed.recording_error
        problem = feed.state().problem
        if bool(problem) != was_down:
            say(f"{problem} Waiting." if problem else "Connected.", to=stderr)
            was_down = bool(problem)
        time.sleep(CHECK_S)


def _is_terminal() -> bool:
    return sys.stdout.isatty() and sys.stdin.isatty()


def _print(shown: Iterable[AnySnapshot], source: str, controls: Controls, as_json: bool) -> None:
    """A line of JSON for each snapshot, or the screen after the last, without its line of keys."""
    if as_json:
        for snapshot in shown:
            sys.stdout.buffer.write(msgspec.json.encode(snapshot) + b"\n")
            sys.stdout.buffer.flush()
        return
    history = reduce(History.extended, shown, History())
    width, height = map(max, stdout.size, LEAST_SIZE)
    if len(history.points) == 1:  # which is nothing to fill large charts with
        width, height = min(width, WIDEST_STILL), LEAST_SIZE[1]
    lines = draw_frame(history, FeedState(source), controls, width, height)
    stdout.print(SegmentLines(lines[:-1], new_lines=True), crop=False)


def _show(feed: SnapshotFeed, controls: Controls, client: Client | None = None) -> None:
    """Without a client, no key changes the server."""
    # Textual takes a moment to import, and scripts do not need it.
    from spectre_cli.tui.app import MonitorApp

    set_mode = (lambda mode: client.set({"mode": mode})) if client else None
    app = MonitorApp(feed, controls, set_mode, client)
    if error := app.run(mouse=False):
        raise error
    if app.return_code:
        sys.exit(app.return_code)
