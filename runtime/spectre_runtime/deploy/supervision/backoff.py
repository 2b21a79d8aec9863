"""When to restart a drafter that keeps dying."""

FIRST_DELAY_S = 1.0
LONGEST_DELAY_S = 60.0
STEADY_S = 120.0  # a drafter that lived this long starts again from the first delay


class Backoff:
    def __init__(self) -> None:
        self._next = FIRST_DELAY_S

    def delay_after(self, lived_s: float) -> float:
        delay = FIRST_DELAY_S if lived_s >= STEADY_S else self._next
        self._next = min(2 * delay, LONGEST_DELAY_S)
        return delay
