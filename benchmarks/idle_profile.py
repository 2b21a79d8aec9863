"""Where a shared device idles in serial rounds, from the stand-in's traces of both workers."""

from collections import defaultdict
from itertools import pairwise
from statistics import median

from tests.cuda_standin.trace import Moment, Trace

# A round passes these in order. Each part lasts from the point before it to its own.
_POINTS = {
    "Target: from its pass's end to asking for drafts": ("target", Moment.SENT),
    "Link, and the drafter's wake-up": ("drafter", Moment.RECEIVED),
    "Drafter: before its first step": ("drafter", Moment.PASS_BEGINS),
    "Drafter: between its steps": ("drafter", Moment.PASS_ENDS),
    "Drafter: from its last step to its reply": ("drafter", Moment.SENT),
    "Link, and the target's wake-up": ("target", Moment.RECEIVED),
    "Target: from the reply to its next pass": ("target", Moment.PASS_BEGINS),
}
PARTS = list(_POINTS)


def idle_profile(folder, start: float, end: float) -> dict[str, float]:
    """Median seconds of each part."""
    moments = sorted(
        (time, role, moment)
        for role in ("target", "drafter")
        for time, moment in Trace(folder, role).between(start, end)
    )
    ends = [i for i, (_, *point) in enumerate(moments) if point == ["target", Moment.PASS_ENDS]]
    samples = defaultdict(list)
    for first, last in pairwise(ends):
        times = defaultdict(list)
        for time, *point in moments[first + 1 : last]:
            times[tuple(point)].append(time)
        steps = zip(*(times["drafter", m] for m in (Moment.PASS_BEGINS, Moment.PASS_ENDS)), strict=False)
        between_steps = sum(begins - ended for (_, ended), (begins, _) in pairwise(steps))
        began = min(times["drafter", Moment.PASS_BEGINS], default=0.0)
        ended = max(times["drafter", Moment.PASS_ENDS], default=0.0)
        for point in (("target", Moment.SENT), ("drafter", Moment.RECEIVED)):
            times[point] = [time for time in times[point] if time < began]
        for point in (("drafter", Moment.SENT), ("target", Moment.RECEIVED)):
            times[point] = [time for time in times[point] if time > ended]
        if not all(map(times.get, _POINTS.values())):
            continue
        before = moments[first][0]
        for part, point in _POINTS.items():
            is_drafting = point == ("drafter", Moment.PASS_ENDS)
            now = times[point][-1 if is_drafting else 0]
            samples[part].append(between_steps if is_drafting else now - before)
            before = now
    return {part: median(seconds) for part, seconds in samples.items()}
