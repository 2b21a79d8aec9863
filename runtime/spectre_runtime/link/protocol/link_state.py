"""The state of a target's link to one drafter. Whether its replies are timely is the breaker's."""

from enum import Enum, auto


class LinkState(Enum):
    JOINING = auto()  # added while the target runs, and yet to answer
    DOWN = auto()  # silent, or it refused this target
    UP = auto()
    DRAINING = auto()  # it is about to stop, and still answers the last Sync
    PARTED = auto()  # it holds no request of this target


class LinkEvent(Enum):
    WELCOME = auto()
    RESTART = auto()  # a Welcome from another instance at the same address
    DRAIN = auto()  # a Welcome that announces a stop
    REFUSAL = auto()
    SILENCE = auto()  # too many heartbeats went unanswered
    PART = auto()  # the target took its requests away


_JOINING, _DOWN, _UP, _DRAINING, _PARTED = LinkState
_WELCOME, _RESTART, _DRAIN, _REFUSAL, _SILENCE, _PART = LinkEvent

# An event that a row lacks leaves the state as it is. So silence after a drain is no fault.
_TRANSITIONS = {
    _JOINING: {_WELCOME: _UP, _RESTART: _UP, _REFUSAL: _DOWN, _SILENCE: _DOWN, _PART: _PARTED},
    _DOWN: {_WELCOME: _UP, _RESTART: _UP, _PART: _PARTED},
    _UP: {_DRAIN: _DRAINING, _REFUSAL: _DOWN, _SILENCE: _DOWN, _PART: _PARTED},
    _DRAINING: {_RESTART: _UP, _REFUSAL: _DOWN, _PART: _PARTED},
    _PARTED: {_RESTART: _UP, _REFUSAL: _DOWN},
}


def next_state(state: LinkState, event: LinkEvent) -> LinkState:
    return _TRANSITIONS[state].get(event, state)
