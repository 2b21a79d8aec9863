"""Which drafter can serve a request soonest.

A round waits for the slowest of its drafters. So one that others keep busy costs a target more when
it is one more to wait for, and targets that share a pool settle on one or two drafters each.
"""

from typing import NamedTuple

_STEPS = 4  # in a usual wait
_NATIVE_EVERY = 10  # draft steps; the drafter's default
_SEQUENCES_TO_DOUBLE_A_STEP = 32
_SPLIT_QUEUES = 4  # what it costs to wait for several queues; fitted in the simulated fleet
# Requests leave a drafter only for one that is this much sooner, since each is prefilled again.
MOVE_MARGIN = 1.3


class DrafterLoad(NamedTuple):
    step: float  # seconds for one sequence
    own: int  # draft requests of this target
    others: int  # and of other targets
    native_step: float  # seconds; 0 without native requests
    link: float = 0.0  # seconds there and back, beyond the nearest drafter's


def seconds_to_serve(load: DrafterLoad, added: int, batch: int) -> float:
    """How long a round would wait, with `added` more of the target's `batch` requests there."""
    step = load.step * (1 + (load.own + load.others + added) / _SEQUENCES_TO_DOUBLE_A_STEP)
    # Drafts go first, but interrupt nothing: on average half of the running step is left.
    queue = (load.native_step + step * bool(load.others)) / 2
    seconds = load.link + _STEPS * (step + load.native_step / _NATIVE_EVERY) + queue
    return seconds + _SPLIT_QUEUES * queue * (1 - (load.own + added) / batch)
