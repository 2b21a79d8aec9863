"""The recording that these tests share, and ways to draw it.

`run.jsonl` is a real run of docs/record_demo.py, with model-written prompts: SmolLM2-360M-Instruct
as target and SmolLM2-135M-Instruct as drafter, on a busy two-core machine.
Only the folder of the drafter's IPC endpoint was changed, to /run/spectre.
"""

from functools import cache, reduce
from pathlib import Path

import msgspec

from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.history import History
from spectre_cli.tui.view import Controls, FeedState
from spectre_runtime.telemetry.recording import Recording

RUN = Path(__file__).with_name("run.jsonl")
SMALL, LARGE = (80, 24), (200, 50)


@cache
def snapshots():
    return tuple(Recording(RUN))


def until(holds):
    """The run up to the first snapshot of which `holds` is true."""
    last = next(n for n, snapshot in enumerate(snapshots()) if holds(snapshot))
    return snapshots()[: last + 1]


def changed(struct, **changes):
    """A copy in which a dict changes the fields of the struct that it names."""
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(getattr(struct, name), msgspec.Struct):
            changes[name] = changed(getattr(struct, name), **value)
    return msgspec.structs.replace(struct, **changes)


def history_of(shown):
    return reduce(History.extended, shown, History())


def frame(shown, size=SMALL, **controls):
    return draw_frame(history_of(shown), FeedState("test"), Controls(**controls), *size)


def screen(shown, size=SMALL, **controls):
    lines = frame(shown, size, **controls)
    return "\n".join("".join(segment.text for segment in line) for line in lines)
