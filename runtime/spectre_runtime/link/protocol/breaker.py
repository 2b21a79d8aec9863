"""The circuit breaker: after C_max missed replies in a row, leave a drafter alone for H rounds."""

from typing import Literal

BreakerState = Literal["closed", "open", "half_open"]

# A drafter that answers probes but keeps missing real deadlines is retried ever more rarely.
_LONGEST_BACKOFF = 16
_REPLIES_TO_FORGIVE = 32


class Breaker:
    def __init__(self, most_misses: int, open_rounds: int) -> None:
        self._most_misses = most_misses
        self._open_rounds = open_rounds
        self._backoff = 1
        self._replies = 0
        self.state: BreakerState = "closed"
        self.misses = 0
        self.rounds_left = 0

    def replied(self) -> None:
        """Only for a current reply that met its deadline."""
        if self.state == "open":
            return
        self.state, self.misses = "closed", 0
        self._replies += 1
        if self._replies >= _REPLIES_TO_FORGIVE:
            self._backoff = 1

    def missed(self) -> None:
        self.misses += 1
        if self.state == "half_open" or self.misses >= self._most_misses:
            self.trip()

    def trip(self) -> None:
        if self.state == "open":
            return
        self.rounds_left = self._open_rounds * self._backoff
        if self.state == "closed":
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        self.state, self._replies = "open", 0

    def end_round(self) -> None:
        if self.state == "open":
            self.rounds_left -= 1
            if self.rounds_left <= 0:
                self.allow_probe()

    def allow_probe(self) -> None:
        if self.state == "open":
            self.state = "half_open"
