"""Where a shared device idles in serial rounds, from the stand-in's traces of both workers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.cuda_standin.trace import Moment, Trace

PARTS = (
    "Target: from its pass's end to asking for drafts",
    "Link, and the drafter's wake-up",
    "Drafter: before its first step",
    "Drafter: between its steps",
    "Drafter: from its last step to its reply",
    "Link, and the target's wake-up",
    "Target: from the reply to its next pass",
)

Windows = Sequence[tuple[float, float]]
Times = dict[tuple[str, Moment], list[float]]


def idle_by_round(folder: Path, windows: Windows) -> list[float]:
    """Seconds between two of the target's passes in which no draft step ran."""
    return [
        times["target", Moment.PASS_BEGINS][0]
        - ended
        - sum(end - begin for begin, end in _steps(times))
        for ended, times in _rounds(folder, windows)
    ]


def idle_by_part(folder: Path, windows: Windows) -> dict[str, float]:
    """The median seconds of each part."""
    rounds = [parts for each in _rounds(folder, windows) if (parts := _parts(*each))]
    return dict(zip(PARTS, map(median, zip(*rounds, strict=True)), strict=True))


def _rounds(folder: Path, windows: Windows) -> Iterator[tuple[float, Times]]:
    """When a pass of the target ended, and all that happened until the next one did."""
    for window in windows:
        ended, times = None, defaultdict(list)
        moments = sorted(
            (time, role, moment)
            for role in ("target", "drafter")
            for time, moment in Trace(folder, role).between(*window)
        )
        for time, role, moment in moments:
            times[role, moment].append(time)
            if (role, moment) == ("target", Moment.PASS_ENDS):
                if ended is not None and times["target", Moment.PASS_BEGINS]:
                    yield ended, times
                ended, times = time, defaultdict(list)


def _steps(times: Times) -> list[tuple[float, float]]:
    begins, ends = times["drafter", Moment.PASS_BEGINS], times["drafter", Moment.PASS_ENDS]
    return list(zip(begins, ends, strict=False))


def _parts(ended: float, times: Times) -> list[float] | None:
    if not (steps := _steps(times)):
        return None
    began, drafted = steps[0][0], steps[-1][1]

    def first(role: str, moment: Moment, after: float) -> float:
        return min((time for time in times[role, moment] if time >= after), default=after)

    asked = first("target", Moment.SENT, ended)
    heard = first("drafter", Moment.RECEIVED, asked)
    replied = first("drafter", Moment.SENT, drafted)
    received = first("target", Moment.RECEIVED, replied)
    between = sum(begin - end for (_, end), (begin, _) in pairwise(steps))
    before = [asked - ended, heard - asked, began - heard]
    launched = times["target", Moment.PASS_BEGINS][0]
    return [*before, between, replied - drafted, received - replied, launched - received]
