"""What rounds cost, learnt from each one, and the speed-up over plain rounds that follows."""

from collections.abc import Sequence

from spectre_runtime.estimators.costs import VerifyCosts
from spectre_runtime.spec.stats import RoundStats

_SURPRISE = 1.5  # a round this much slower than foreseen ends its plan at once
# Quicker rounds weigh less in the speed-up, so that it always covers a few seconds.
_FULL_WEIGHT_S = 0.1


class RoundCosts(VerifyCosts):
    def __init__(self, verify_ms: dict[int, float], ragged: bool, stats: RoundStats) -> None:
        super().__init__({size: ms / 1e3 for size, ms in verify_ms.items()})
        self._ragged = ragged
        self._stats = stats

    def learn(
        self,
        width: int,
        drafted: Sequence[int],
        gained: Sequence[int],
        context: int,
        seconds: float,
        wait: float,
        overhead: float,
        is_disturbed: bool,
    ) -> bool:
        """Returns whether the round was far slower than foreseen.

        `seconds` and `wait` make up the round by the clock. `overhead` is the host's part.
        """
        batch = len(gained)
        verified = batch + sum(drafted) if self._ragged else batch * width
        is_surprise = seconds > _SURPRISE * self.at(batch, context)(verified)
        if not is_disturbed:
            self.observe(batch, context, verified, seconds)
        plain = self.at(batch, context)(batch) if width > 1 else seconds
        if width > 1 and not (is_disturbed or self._ragged or self.is_timed(batch, context)):
            # Attention over a long context costs a GPU the same at any width.
            plain += max(0.0, seconds - overhead - self.curve(verified))
        weight = min(1.0, plain / _FULL_WEIGHT_S)
        self._stats.seconds.add(seconds + wait, weight)
        self._stats.waits.add(wait, weight)
        self._stats.plain_seconds.add(plain * sum(gained) / batch, weight)
        return is_surprise
