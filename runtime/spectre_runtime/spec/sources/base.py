"""What a round needs of a source of drafts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from spectre_runtime.link.protocol.request import Request
from spectre_runtime.spec.round import Round

__all__ = ["NO_PROPOSAL", "DraftSource", "Proposal"]


class Proposal(NamedTuple):
    tokens: list[int]
    gains: list[float]  # for each token, the chance that it and all before it are accepted


NO_PROPOSAL = Proposal([], [])


class DraftSource(Protocol):
    """A class that inherits from this gets the methods that an instant source has no use for."""

    id: str  # its key in the pool and in `totals.sources`
    is_instant: bool  # it proposes without being asked first

    def is_on(self, planned: Round) -> bool: ...

    def propose(self, request: Request, most: int) -> Proposal:
        """The drafts that it has now, after the request's committed tokens."""

    def extend(self, request: Request, proposal: Proposal, most: int) -> Proposal:
        """Another source's proposal, continued up to `most` drafts in all."""
        return proposal

    def expected_gains(self, planned: Round, request: Request) -> list[float]:
        """Its acceptance: the gains of the drafts that it would bring if it were asked."""
        return []

    def wait_seconds(self, planned: Round, requests: Sequence[Request]) -> float:
        """Its cost: how long the round would wait if it were asked for these."""
        return 0.0

    def ask(self, planned: Round, requests: Sequence[Request]) -> None:
        """Start drafting, and return at once."""
        return

    def collect(self, planned: Round) -> None:
        """Wait for what was asked, until the source's deadline at the latest."""
        return

    def committing(self, done: Round, runs: Sequence[list[int]]) -> Callable[[], None]:
        """Each request is about to commit its run. Returns the learning, to be done later."""

    def work_ahead(self) -> None:
        """Called while the device is busy with a pass."""
        return

    def open(self, request: Request) -> None:
        return

    def release(self, request: Request) -> None: ...

    def flush(self) -> None:
        """The prefix cache was flushed, so forget the text of earlier requests."""
        return
