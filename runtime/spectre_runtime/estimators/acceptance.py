"""How likely drafts are to be accepted, from the drafter's confidence and from experience."""

from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE_LEVELS = 10
PRIOR_AGREEMENT = 0.75  # assumed of a drafter until it shows otherwise

_FADE_PER_ROUND = 0.99
_REQUEST_FADE = 0.97
_REQUEST_PRIOR_TRIALS = 8.0
_REQUEST_PRIOR_MISSES = 4.0
# Of its agreement, what a compressed drafter kept in benchmarks/compression.py.
_KEPT_FOLLOWING, _KEPT_OTHERWISE = 0.98, 0.85
_LOSS_PRIOR_TRIALS = 100.0
_LOSS_FADE_PER_ROUND = 0.998


def confidence_level(probability: float) -> int:
    # Squaring spreads the levels where most drafts are, close to certainty.
    return min(CONFIDENCE_LEVELS - 1, int(probability * probability * CONFIDENCE_LEVELS))


@dataclass(slots=True)
class RequestAcceptance:
    """One request's recent drafts."""

    trials: float = 0.0
    misses: float = 0.0
    expected_misses: float = 0.0


class Acceptance:
    def __init__(self, agreement: float | None = None) -> None:
        self._prior = PRIOR_AGREEMENT if agreement is None else min(max(agreement, 0.0), 1.0)
        self._hits = [0.0] * CONFIDENCE_LEVELS
        self._trials = [0.0] * CONFIDENCE_LEVELS
        self._skipped = self._skipped_hits = 0.0
        self.end_round()

    def score(self, record: RequestAcceptance, confidence: Sequence[int], matched: int) -> None:
        """Learn from drafts of which the first `matched` were right and any next one wrong."""
        for position, level in enumerate(confidence[: matched + 1]):
            hit = position < matched
            self._trials[level] += 1
            self._hits[level] += hit
            record.trials = record.trials * _REQUEST_FADE + 1
            record.misses = record.misses * _REQUEST_FADE + (not hit)
            record.expected_misses = record.expected_misses * _REQUEST_FADE + 1 - self.odds[level]

    def credit_skipped(self, tokens: int) -> None:
        """Credit tokens that other sources drafted, or `agreement` would sample only hard ones."""
        self._skipped += tokens
        self._skipped_hits += tokens * self.odds[-1]

    def end_round(self) -> None:
        self._skipped *= _FADE_PER_ROUND
        self._skipped_hits *= _FADE_PER_ROUND
        self._hits = [hits * _FADE_PER_ROUND for hits in self._hits]
        self._trials = [trials * _FADE_PER_ROUND for trials in self._trials]
        hits, trials = sum(self._hits) + self._skipped_hits, sum(self._trials) + self._skipped
        self.agreement = (hits + self._prior) / (trials + 1)
        trust = min(1.0, self.agreement / PRIOR_AGREEMENT)
        self.odds = [
            (self._hits[level] + 3 * trust * ((level + 0.7) / CONFIDENCE_LEVELS) ** 0.35)
            / (self._trials[level] + 3)
            for level in range(CONFIDENCE_LEVELS)
        ]
        self.low_confidence_ratio = self._low_confidence_ratio()

    def agreement_of(self, record: RequestAcceptance) -> float:
        hits = record.trials - record.misses + _REQUEST_PRIOR_TRIALS * self.agreement
        return hits / (record.trials + _REQUEST_PRIOR_TRIALS)

    def gains(self, record: RequestAcceptance, confidence: Sequence[int]) -> list[float]:
        """For each draft, the chance that it is committed: it and all before it are right."""
        miss_ratio = (record.misses + _REQUEST_PRIOR_MISSES) / (
            record.expected_misses + _REQUEST_PRIOR_MISSES
        )
        gains, reach = [], 1.0
        for level in confidence:
            reach *= max(0.0, 1 - (1 - self.odds[level]) * miss_ratio)
            gains.append(reach)
        return gains

    def _low_confidence_ratio(self) -> float:
        """Agreement where the drafter errs, over agreement overall. 1: confidence tells nothing."""
        weights = [trials + 0.1 for trials in self._trials]
        misses = [weight * (1 - odds) for weight, odds in zip(weights, self.odds, strict=True)]
        where_wrong = sum(m * odds for m, odds in zip(misses, self.odds, strict=True)) / sum(misses)
        overall = 1 - sum(misses) / sum(weights)
        return min(1.0, where_wrong / overall) if overall > 0 else 1.0


class CompressionLoss:
    """What compression costs in agreement, from long prompts that were sent in each form."""

    def __init__(self) -> None:
        self.follows_answers = True  # whether passages do
        self._hits, self._trials = [0.0, 0.0], [0.0, 0.0]  # whole, then compressed

    def score(self, is_compressed: bool, drafts: int, matched: int) -> None:
        self._hits[is_compressed] += matched
        self._trials[is_compressed] += min(drafts, matched + 1)

    def end_round(self) -> None:
        self._hits = [hits * _LOSS_FADE_PER_ROUND for hits in self._hits]
        self._trials = [trials * _LOSS_FADE_PER_ROUND for trials in self._trials]

    @property
    def share(self) -> float:
        """Unmeasured, whole prompts are assumed to do well, so that poor agreement tries them."""
        kept = _KEPT_FOLLOWING if self.follows_answers else _KEPT_OTHERWISE
        hoped_for = min(1.0, self._agreement(True, kept * PRIOR_AGREEMENT) / kept)
        whole = self._agreement(False, max(hoped_for, PRIOR_AGREEMENT))
        return max(0.0, 1 - self._agreement(True, kept * whole) / whole)

    def _agreement(self, is_compressed: bool, prior: float) -> float:
        hits = self._hits[is_compressed] + _LOSS_PRIOR_TRIALS * prior
        return hits / (self._trials[is_compressed] + _LOSS_PRIOR_TRIALS)
