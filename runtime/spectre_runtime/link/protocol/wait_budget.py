"""The bound on how long failed drafters can hold one stream up.

A wait that ends without its drafts is charged to every stream in the batch, and no wait may outlast
what the oldest of them has left. Only the target's own clock enters, so no report can lift it.
"""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

BOUND_S = 2.0
_BUDGET_S = BOUND_S - 0.1  # a wait ends a little after its deadline
# One outage may take this share of what is left, so that a stream can still wait afterwards.
_OUTAGE_SHARE = 0.6
LONGEST_HOLD_S = _OUTAGE_SHARE * _BUDGET_S

Drafter = TypeVar("Drafter", bound=Hashable)


class WaitBudget(Generic[Drafter]):
    def __init__(self) -> None:
        self.lost = 0.0  # seconds since the start; a stream notes it as it opens
        self.available = LONGEST_HOLD_S  # for the next wait
        # Waits whose drafters may yet prove to have been merely late.
        self.charges: list[tuple[float, set[Drafter]]] = []
        self._lost_before_oldest = 0.0

    def serve(self, lost_before_oldest: float) -> None:
        """Start a round, given `lost` as it was when the batch's oldest stream opened."""
        self._lost_before_oldest = lost_before_oldest
        self._update()

    def charge(self, seconds: float, drafters: Iterable[Drafter]) -> None:
        self.charges.append((seconds, set(drafters)))
        self._update()

    def confirm(self, drafter: Drafter) -> None:
        """It has failed, so the waits for it are lost for good."""
        self.lost += sum(seconds for seconds, owing in self.charges if drafter in owing)
        self.charges = [charge for charge in self.charges if drafter not in charge[1]]
        self._update()

    def refund(self, drafter: Drafter) -> None:
        """It was merely late."""
        rest = ((seconds, owing - {drafter}) for seconds, owing in self.charges)
        self.charges = [(seconds, owing) for seconds, owing in rest if owing]
        self._update()

    def _update(self) -> None:
        left = _BUDGET_S - (self.lost - self._lost_before_oldest)
        charged = sum(seconds for seconds, _ in self.charges)
        self.available = max(0.0, _OUTAGE_SHARE * left - charged)
