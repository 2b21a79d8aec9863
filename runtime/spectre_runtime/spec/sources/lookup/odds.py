"""The chance that a looked-up token is accepted, learnt by the match's length and support."""

from collections.abc import Iterator
from dataclasses import dataclass

from spectre_runtime.spec.sources.lookup.matcher import LONGEST_MATCH, Match

# Matches of up to this many tokens share a figure, which starts from this guess.
_PRIORS = {1: 0.2, 2: 0.4, 3: 0.5, 5: 0.65, 8: 0.8, 15: 0.85, 31: 0.92, 1 << 30: 0.96}
_BUCKET_OF_LENGTH = [sum(length > top for top in _PRIORS) for length in range(LONGEST_MATCH + 1)]
_PRIOR_TRIALS = 6.0
_MOST_TRIALS = 50.0  # older evidence fades, so that the odds follow the traffic
_REQUEST_FADE = 0.9
_REQUEST_PRIOR = 3.0


@dataclass(slots=True)
class RequestOdds:
    """One request's recent outcomes, beside those that the odds foretold."""

    hits: float = _REQUEST_PRIOR
    expected_hits: float = _REQUEST_PRIOR
    misses: float = _REQUEST_PRIOR
    expected_misses: float = _REQUEST_PRIOR

    @property
    def ratio(self) -> float:
        """Its own odds of a hit, over everyone's."""
        return self.hits * self.expected_misses / (self.expected_hits * self.misses)

    def add(self, hits: float, expected_hits: float, trials: int) -> None:
        def faded(old: float, new: float) -> float:
            return _REQUEST_PRIOR + (old - _REQUEST_PRIOR) * _REQUEST_FADE + new

        self.hits, self.expected_hits = (
            faded(self.hits, hits),
            faded(self.expected_hits, expected_hits),
        )
        self.misses = faded(self.misses, trials - hits)
        self.expected_misses = faded(self.expected_misses, trials - expected_hits)


class MatchOdds:
    def __init__(self) -> None:
        # By origin and the sign of the support, then by length.
        self._chances = [list(_PRIORS.values()) for _ in range(6)]
        self._trials = [[_PRIOR_TRIALS] * len(_PRIORS) for _ in range(6)]

    def gains(
        self, match: Match, most: int, own: RequestOdds, reach: float, least: float
    ) -> list[float]:
        """For each draft, `reach` times the chance that it and all before it are accepted.

        The list ends before the first that is below `least`.
        """
        ratio, gains = own.ratio, list[float]()
        for row, bucket in _cells(match, most):
            chance = self._chances[row][bucket]
            reach *= chance * ratio / (chance * ratio + 1 - chance)
            if reach < least and gains:  # the first stays, so that it is scored
                break
            gains.append(reach)
        return gains

    def score(self, match: Match, hits: int, trials: int, own: RequestOdds) -> None:
        """Of `trials` drafts, the first `hits` were right and any other wrong."""
        expected = 0.0
        for position, (row, bucket) in enumerate(_cells(match, trials)):
            chances, counts = self._chances[row], self._trials[row]
            expected += chances[bucket]
            counts[bucket] = min(_MOST_TRIALS, counts[bucket] + 1)
            chances[bucket] += ((position < hits) - chances[bucket]) / counts[bucket]
        own.add(hits, expected, trials)


def _cells(match: Match, count: int) -> Iterator[tuple[int, int]]:
    """Each accepted draft makes the match longer. Support is known for the first only."""
    row = 3 * match.in_history + 1
    sign = (match.support > 0) - (match.support < 0)
    for length in range(match.length, match.length + count):
        yield row + sign, _BUCKET_OF_LENGTH[min(LONGEST_MATCH, length)]
        sign = 0
