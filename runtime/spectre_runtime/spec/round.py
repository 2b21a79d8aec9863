"""One round's state, from its plan to its drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spectre_runtime.link.protocol.request import Request
from spectre_runtime.spec.planner.planner import RoundPlan
from spectre_runtime.tuning import RoundKind, Tuning


class DraftOrigin(NamedTuple):
    source: str
    start: int  # the drafts before this one are the model's


@dataclass
class Round:
    kind: RoundKind
    width: int
    requests: Sequence[Request | None]  # None for one that cannot speculate
    drafts: list[list[int]]
    context: int  # the requests' mean length
    wait: float = 0.0  # seconds spent waiting for drafts
    waits: bool = False  # for the last round's tokens, and perhaps for drafts
    # Its pass is prepared before the drafts arrive, so it keeps the width that was planned.
    prepared_ahead: bool = False
    tuning: Tuning = field(default_factory=Tuning)
    plan: RoundPlan = field(default_factory=lambda: RoundPlan("plain", 1, "no round yet"))
    speculating: Sequence[Request] = ()  # `requests` without the Nones
    is_flexible: bool = False  # the drafts at hand decide whom to ask, once the last pass has ended
    asked_model: bool = False
    origins: dict[int, DraftOrigin] = field(default_factory=dict)  # by row, unless all the model's
