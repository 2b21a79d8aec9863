"""What passes and draft steps cost, in seconds, as measured so far."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import log2

from spectre_runtime.estimators.average import Average

# Dense where kernels cost in stairs, which is where a well-chosen size gains most.
TIMED_PASS_SIZES = (
    *(1, 2, 3, 4, 6, 8, 12, 14, 18, 24, 28),
    *(48, 64, 96, 128, 192, 256, 384, 512, 768, 1024),
)

# One slow pass (a page fault, a collection) must not overturn the plan.
_LARGEST_CORRECTION = 0.3
_LONGEST_MEMORY = 512  # rounds
_KV_READ_ERROR = 8  # the factor by which timings may correct a drafter's own figure
_TELLING_SHARE = 0.25  # of a step; a smaller change of context is lost in the noise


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
class _Surplus:
    """What rounds of one size cost beyond the start-up curve."""

    seconds: float
    samples: int = 0
    seen: int = 0  # the cell's round

    def is_fresh(self, now: int) -> bool:
        """A figure lapses, and soon if it rests on one round, so that its size is tried again."""
        return now - self.seen <= min(_LONGEST_MEMORY, 24 * self.samples**2)


@dataclass
class _Cell:
    rounds: int = 0
    by_tokens: dict[int, _Surplus] = field(default_factory=dict)


class VerifyCosts:
    """A round's cost: the start-up curve over tokens, plus what live rounds add to it.

    Each batch size and context length learns its own surplus. Where none is known the estimate is
    optimistic: nothing for a plain round, and no more for wider rounds than for the widest seen. So
    the planner tries a size exactly when it might be the best, which is all the exploring it does.
    """

    def __init__(self, calibration: Mapping[int, float]) -> None:
        self.curve = Curve(calibration)
        self._cells: dict[tuple[int, int], _Cell] = {}

    def at(self, batch: int, context: int) -> Callable[[float], float]:
        """Seconds by tokens verified, for `batch` requests of mean length `context`."""
        cell = self._cells.get(_cell(batch, context), _Cell())
        known = {n: s.seconds for n, s in cell.by_tokens.items() if s.is_fresh(cell.rounds)}
        lowest = min([0.0, *known.values()])
        surplus = Curve({bucket(batch): lowest} | known)

        def seconds(tokens: float) -> float:
            calibrated = self.curve(tokens)
            return max(calibrated + surplus(min(tokens, surplus.sizes[-1])), calibrated / 4)

        return seconds

    def is_timed(self, batch: int, context: int) -> bool:
        """Whether plain rounds of this batch and context have run lately."""
        cell = self._cells.get(_cell(batch, context))
        plain = cell and cell.by_tokens.get(bucket(batch))
        return bool(cell and plain and plain.is_fresh(cell.rounds))

    def observe(self, batch: int, context: int, tokens: int, seconds: float) -> None:
        cell = self._cells.setdefault(_cell(batch, context), _Cell())
        cell.rounds += 1
        calibrated = self.curve(tokens)
        own = cell.by_tokens.setdefault(bucket(tokens), _Surplus(0.0))
        error = seconds - calibrated - own.seconds
        if not own.samples or not own.is_fresh(cell.rounds):
            own.seconds += error
        else:
            error = min(error, (calibrated + own.seconds) * _LARGEST_CORRECTION)
            own.seconds += error * max(0.1, 1 / (own.samples + 1))
            if own.samples > 8:  # then it is the machine that changed, for every size
                for other in cell.by_tokens.values():
                    other.seconds += 0.05 * error
        own.samples, own.seen = own.samples + 1, cell.rounds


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
            if surprise < -_LARGEST_CORRECTION:
                surprise *= 4  # disturbances only ever slow a step, so a quick one is believed
            # Longer contexts and busier machines move every size together.
            for other in self.points:
                self.points[other] *= 1 + surprise * (0.15 if other == size else 0.05)
        else:
            self.points[size] = seconds
        self._curve = None


class ContextDraftCosts(DraftCosts):
    """With the reading of KV set apart, so that steps at other contexts can be foreseen."""

    def __init__(self, known: Mapping[int, float]) -> None:
        super().__init__(known)
        self.context = 0.0  # tokens of each sequence, in the steps that are being taken
        self.stated_kv_read = 0.0  # seconds for a token, as the drafter reckons them
        self._correction = Average(4)
        self._correction.add(1.0)
        self._earlier: dict[int, tuple[float, float]] = {}  # tokens and seconds, by sequences

    @property
    def kv_read(self) -> float:
        return self.stated_kv_read * self._correction.get(1.0)

    def step(self, sequences: int, context: float | None = None) -> float:
        tokens = sequences * (self.context if context is None else context)
        return super().step(sequences) + tokens * self.kv_read

    def observe(self, sequences: int, seconds: float) -> None:
        reading = sequences * self.context * self.kv_read
        super().observe(sequences, max(seconds - reading, seconds / _KV_READ_ERROR))

    def correct_kv_read(self, sequences: int, seconds: float) -> None:
        """From two steps with as many sequences and far different contexts."""
        size, tokens = bucket(sequences), sequences * self.context
        tokens_then, seconds_then = self._earlier.setdefault(size, (tokens, seconds))
        stated = (tokens - tokens_then) * self.stated_kv_read
        is_far = max(tokens, tokens_then) > 2 * min(tokens, tokens_then)
        if is_far and abs(stated) > _TELLING_SHARE * min(seconds, seconds_then):
            ratio = (seconds - seconds_then) / stated
            self._correction.add(min(max(ratio, 1 / _KV_READ_ERROR), _KV_READ_ERROR))
            self._earlier[size] = tokens, seconds


class PrefillCosts:
    """A drafter's prefill by its tokens. On a GPU a short one costs far more for each token."""

    def __init__(self) -> None:
        self._per_token: dict[int, Average] = {}  # by the power of two nearest to the tokens

    def seconds(self, tokens: float) -> float:
        """Zero until one has been timed. Outside the sizes seen, in proportion to the nearest."""
        if not self._per_token:
            return 0.0
        curve = Curve({size: size * mean.get(0.0) for size, mean in self._per_token.items()})
        nearest = min(max(tokens, curve.sizes[0]), curve.sizes[-1])
        return curve(nearest) * tokens / nearest

    def observe(self, tokens: int, seconds: float) -> None:
        size = 2 ** round(log2(tokens))
        self._per_token.setdefault(size, Average(4)).add(seconds / tokens)
