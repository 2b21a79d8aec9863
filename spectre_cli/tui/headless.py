"""The monitor for scripts: one frame, or a stream of snapshots, with no screen taken over."""

import sys
import time
from collections.abc import Iterable, Iterator

import msgspec
from rich.segment import Segments

from spectre_cli.reports.printing import say, stderr, stdout
from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.live import LiveFeed
from spectre_cli.tui.view import Controls, Link, Past
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.history import History

CHECK_S = 0.25
LEAST_SIZE = (80, 24)
WIDEST_STILL = 100


def print_frame(snapshots: Iterable[AnySnapshot], source: str, controls: Controls) -> None:
    """The screen as it stands after the last snapshot, without its line of keys."""
    history = History()
    for snapshot in snapshots:
        history.add(snapshot)
    width, height = map(max, stdout.size, LEAST_SIZE)
    if len(history.samples) == 1:
        # One snapshot has nothing to fill large charts with.
        width, height = min(width, WIDEST_STILL), LEAST_SIZE[1]
    for line in draw_frame(Past.of(history), Link(source), controls, width, height)[:-1]:
        stdout.print(Segments(line), crop=False)
        stdout.line()


def print_json_lines(snapshots: Iterable[AnySnapshot]) -> None:
    for snapshot in snapshots:
        sys.stdout.buffer.write(msgspec.json.encode(snapshot) + b"\n")
        sys.stdout.buffer.flush()


def follow(feed: LiveFeed) -> Iterator[AnySnapshot]:
    """Snapshots until interrupted. Outages are told on standard error, once each."""
    was_down = False
    while True:
        yield from feed.take()
        if feed.recording_error:
            raise feed.recording_error
        problem = feed.link().problem
        if bool(problem) != was_down:
            say(f"{problem} Waiting." if problem else "Connected.", to=stderr)
            was_down = bool(problem)
        time.sleep(CHECK_S)
