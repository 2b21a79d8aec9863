"""What the planner takes and gives: a batch, each source's estimate for it, and the plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from spectre_runtime.request import Request
from spectre_runtime.tuning import GAMMA_LIMIT, RoundKind, Tuning

# A plan gives way only to one that is clearly better, so that noise does not make it flap.
SWITCH_MARGIN = 1.02
# Forecasts err, and plain rounds cannot lose, so speculation must beat them by this much.
SPECULATION_MARGIN = 1.03


class Batch(NamedTuple):
    tuning: Tuning
    requests: Sequence[Request]  # those that can speculate
    size: int  # with those that cannot
    context: int  # the requests' mean length
    max_width: int = GAMMA_LIMIT  # for which the engine has room


@dataclass(frozen=True, kw_only=True)
class PassCost:
    batch: int
    verify: Callable[[float], float]  # seconds for a round, by tokens verified
    # Pass sizes worth aiming at when each request may have its own width. Empty: one width for all.
    pass_sizes: Sequence[int] = ()


@dataclass(frozen=True)
class Forecast:
    kind: RoundKind
    width: int
    tokens: float  # committed in a round
    verify: float  # seconds
    wait: float  # seconds

    @property
    def rate(self) -> float:
        return self.tokens / (self.verify + self.wait)


@dataclass(frozen=True)
class Estimate:
    """The best rounds with one source's drafts. Plain ones, and why, if those would not pay."""

    kind: RoundKind
    width: int
    reason: str
    forecast: Forecast | None = None  # None where the user chose the kind and the width
    cost: PassCost | None = None  # behind the forecast
    can_draft: bool = True  # for at least one request of this batch
    needs_tokens: bool = False  # the host must have the last pass's tokens before the next launch
    depth: int = 0  # drafts that every rank makes on its device


class Selection(Enum):
    """How a round comes by its drafts."""

    NONE = auto()
    ON_DEVICE = auto()  # all are the lead's, and the host waits for nothing
    PLANNED = auto()  # the lead is asked for every request, and instant sources may better it
    ADAPTIVE = auto()  # the drafts at hand decide whom to ask, once the last pass has ended


@dataclass(frozen=True)
class RoundPlan:
    tuning: Tuning
    estimate: Estimate
    lead: str | None = None  # the source of that estimate; a plain round does not ask it
    instant: tuple[str, ...] = ()  # the sources whose drafts need no asking
    selection: Selection = Selection.NONE
    kind: RoundKind = "plain"
    width: int = 1
    waits: bool = False  # for the last round's tokens, and perhaps for drafts
