"""Which drafter can serve a request soonest.

A round waits for the slowest of its drafters. So one that others keep busy costs a target more when
it is one more to wait for, and targets that share a pool settle on one or two drafters each.
"""

from collections.abc import Collection, Sequence
from random import Random
from typing import NamedTuple

from spectre_runtime.link.protocol.target_end import HEARTBEAT_S, TargetEnd

_STEPS = 4  # in a usual wait
_NATIVE_EVERY = 10  # draft steps; the drafter's default
_SEQUENCES_TO_DOUBLE_A_STEP = 32
_SPLIT_QUEUES = 4  # what it costs to wait for several queues; fitted in the simulated fleet
# Requests leave a drafter only for one that is this much sooner, since each is prefilled again.
_MOVE_MARGIN = 1.3
_UNKNOWN_STEP_S = 0.002
# Timings that differ by less than these are taken for noise.
_ALIKE_STEPS = 2.0  # a factor
_ALIKE_LINKS_S = 0.002
_TIMINGS_LAPSE_S = 30.0  # so that a drafter that was slow once is tried again
_REVIEW_S = 2 * HEARTBEAT_S  # by then the loads show the last moves
_LIKELY_ROUNDS = 64  # over which a move must repay its prefill


class _Queue(NamedTuple):
    step: float  # seconds for one sequence
    own: int  # draft requests of this target
    others: int  # and of other targets
    native_step: float  # seconds; 0 without native requests
    link: float = 0.0  # seconds there and back, beyond the nearest drafter's


def _seconds_to_serve(load: _Queue, added: int, batch: int) -> float:
    """How long a round would wait, with `added` more of the target's `batch` requests there."""
    step = load.step * (1 + (load.own + load.others + added) / _SEQUENCES_TO_DOUBLE_A_STEP)
    # Drafts go first, but interrupt nothing: on average half of the running step is left.
    queue = (load.native_step + step * bool(load.others)) / 2
    seconds = load.link + _STEPS * (step + load.native_step / _NATIVE_EVERY) + queue
    return seconds + _SPLIT_QUEUES * queue * (1 - (load.own + added) / batch)


class Router:
    def __init__(self) -> None:
        self.random = Random()
        self.next_review = 0.0

    def soonest(self, usable: Collection[TargetEnd], now: float) -> TargetEnd | None:
        """For a new request."""
        with_room = [end for end in usable if end.has_room_for(1)]
        if len(with_room) < 2:
            return with_room[0] if with_room else None
        seconds = _seconds_for_one_more(with_room, now)
        return min(seconds, key=seconds.__getitem__)

    def likely(self, usable: Sequence[TargetEnd], now: float) -> Sequence[TargetEnd]:
        """Those that a round would wait for: in use, or about as soon as any for a new request."""
        if len(usable) < 2:
            return usable
        seconds = _seconds_for_one_more(usable, now)
        least = min(seconds.values())
        return [end for end in usable if end.requests or seconds[end] <= 1.05 * least]

    def move(self, usable: Collection[TargetEnd], now: float) -> tuple[TargetEnd, TargetEnd] | None:
        """A drafter that others have made slow, and one that should take its requests over.

        Every target sees the same loads. Each moves only by chance, or all would move as one.
        """
        self.next_review = now + _REVIEW_S * (0.5 + self.random.random())
        loads, batch = _loads(usable, now), sum(len(end.requests) for end in usable)
        waits = {end: _seconds_to_serve(loads[end], 0, batch) for end in usable if end.requests}
        slowest = max(waits, key=waits.__getitem__, default=None)
        if slowest is None or not (loads[slowest].others or loads[slowest].native_step):
            return None
        moved = len(slowest.requests)
        tokens = sum(len(request.tokens) for request in slowest.requests.values())
        prefill = slowest.latency.prefill_costs.seconds(tokens) / _LIKELY_ROUNDS
        gains = {
            end: 1 - (_seconds_to_serve(loads[end], moved, batch) + prefill) / waits[slowest]
            for end in usable
            if end is not slowest and end.has_room_for(moved)
        }
        better = [end for end, gain in gains.items() if gain > 1 - 1 / _MOVE_MARGIN]
        if not better:
            return None
        (chosen,) = self.random.choices(better, [gains[end] for end in better])
        is_crowded = loads[slowest].others > 0
        return None if is_crowded and self.random.random() > gains[chosen] else (slowest, chosen)


def _seconds_for_one_more(ends: Collection[TargetEnd], now: float) -> dict[TargetEnd, float]:
    batch = 1 + sum(len(end.requests) for end in ends)
    return {end: _seconds_to_serve(load, 1, batch) for end, load in _loads(ends, now).items()}


def _loads(ends: Collection[TargetEnd], now: float) -> dict[TargetEnd, _Queue]:
    steps = {end: end.latency.costs.step(1) for end in ends}
    quickest = min(filter(None, steps.values()), default=_UNKNOWN_STEP_S)
    links = {end: end.latency.least_link for end in ends}
    nearest = min((link for link in links.values() if link is not None), default=0.0)
    loads = {}
    for end, step in steps.items():
        load = end.load
        assert load is not None
        is_timed = now - end.timed_at < _TIMINGS_LAPSE_S
        further = (links[end] or nearest) - nearest
        natives = load.native_running + load.native_queued
        # A queue means prefills, which are the longest steps.
        typical = load.longest_step if load.native_queued else load.native_step
        loads[end] = _Queue(
            step=step if is_timed and step > _ALIKE_STEPS * quickest else quickest,
            own=len(end.requests),
            others=end.others_requests,
            native_step=(typical or load.longest_step or quickest) if natives else 0.0,
            link=further if is_timed and further > _ALIKE_LINKS_S else 0.0,
        )
    return loads
