"""What passes and draft steps cost, in seconds, as measured so far."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import log2

# One slow pass (a page fault, a collection) must not overturn the plan.
_LARGEST_CORRECTION = 0.3
# A size that once looked bad is believed a little less each round, so it gets tried again.
_DETAIL_FADE = 0.995


class Curve:
    """Straight lines between measured points, continued past the last one."""

    def __init__(self, points: Mapping[int, float]) -> None:
        self.sizes = sorted(points)
        self._costs = [points[size] for size in self.sizes]

    def __call__(self, size: float) -> float:
        sizes, costs = self.sizes, self._costs
        above = bisect_left(sizes, size)
        if above == 0:
            return costs[0]
        if above < len(sizes):
            share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
            return costs[above - 1] + share * (costs[above] - costs[above - 1])
        # Kernels cost in stairs, so the slope comes from the curve's whole upper half.
        anchor = sizes[-1] / 2
        return costs[-1] + (size - sizes[-1]) * max(0.0, costs[-1] - self(anchor)) / anchor


def bucket(size: int) -> int:
    """Small sizes stand alone. Larger ones within a fifth of each other share a figure."""
    return size if size <= 16 else round(2 ** (round(log2(size) * 4) / 4))


@dataclass
class _Correction:
    common: float
    by_tokens: dict[int, float] = field(default_factory=dict)


class VerifyCosts:
    """A round's cost: the start-up curve over tokens, plus what live rounds add to it.

    Attention and scheduling add about the same at every width, so each batch size and context
    length has one common correction, and a fading one for each size that has run.
    """

    def __init__(self, calibration: Mapping[int, float]) -> None:
        self.curve = Curve(calibration)
        self._corrections: dict[tuple[int, int], _Correction] = {}
        self._latest = _Correction(0.0)

    def at(self, batch: int, context: int) -> Callable[[float], float]:
        """Seconds by tokens verified, for `batch` requests of mean length `context`."""
        correction = self._corrections.get(_cell(batch, context), _Correction(self._latest.common))

        def seconds(tokens: float) -> float:
            calibrated = self.curve(tokens)
            detail = correction.by_tokens.get(bucket(round(tokens)), 0.0)
            return max(calibrated + correction.common + detail, calibrated / 4)

        return seconds

    def observe(self, batch: int, context: int, tokens: int, seconds: float) -> None:
        predicted = self.at(batch, context)(tokens)
        error = seconds - predicted
        cell = _cell(batch, context)
        if cell not in self._corrections:
            self._corrections[cell] = _Correction(self._latest.common + min(error, predicted))
            self._latest = self._corrections[cell]
            return
        self._latest = correction = self._corrections[cell]
        error = min(error, predicted * _LARGEST_CORRECTION)
        details = correction.by_tokens
        for size in details:
            details[size] *= _DETAIL_FADE
        correction.common += 0.15 * error
        details[bucket(tokens)] = details.get(bucket(tokens), 0.0) + 0.1 * error


def _cell(batch: int, context: int) -> tuple[int, int]:
    return bucket(batch), (context // 128).bit_length()


class DraftCosts:
    """A draft step's cost by the sequences in it, learnt from the drafter's own timings."""

    def __init__(self, known: Mapping[int, float]) -> None:
        self.points = dict(known)
        self._curve: Curve | None = None

    def step(self, sequences: int) -> float:
        """Zero until a step has been timed, which makes the planner try one."""
        if not self.points:
            return 0.0
        self._curve = self._curve or Curve(self.points)
        return self._curve(sequences)

    def observe(self, sequences: int, seconds: float) -> None:
        size = bucket(sequences)
        if size in self.points:
            surprise = min(seconds / self.points[size] - 1, _LARGEST_CORRECTION * 3)
            # Longer contexts and busier machines move every size together.
            for other in self.points:
                self.points[other] *= 1 + surprise * (0.15 if other == size else 0.05)
        else:
            self.points[size] = seconds
        self._curve = None
