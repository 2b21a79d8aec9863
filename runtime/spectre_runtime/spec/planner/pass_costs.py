"""The passes that a target can run, and what rounds of them cost, learnt from each one."""

from collections.abc import Mapping, Sequence

from spectre_runtime.estimators.costs import VerifyCosts
from spectre_runtime.spec.planner.plan import PassCost
from spectre_runtime.spec.round import Round

_SURPRISE = 1.5  # a round this much slower than foreseen outdates the estimates at once


class PassCosts(VerifyCosts):
    def __init__(self, verify_ms: Mapping[int, float], widths: Sequence[int], ragged: bool) -> None:
        """`ragged`: each request in a pass may have its own width, so padding costs nothing."""
        super().__init__({size: ms / 1e3 for size, ms in verify_ms.items()})
        self.verify_ms = verify_ms
        self.widths = widths
        self.is_ragged = ragged
        self.surprises = 0

    def for_batch(self, batch: int, context: int) -> PassCost:
        sizes = self.curve.sizes if self.is_ragged else ()
        return PassCost(batch=batch, verify=self.at(batch, context), pass_sizes=sizes)

    def width_for(self, tokens: int) -> int:
        return next(width for width in self.widths if width >= tokens)

    def learn(self, done: Round, seconds: float, overhead: float) -> float:
        """Returns what a plain round would have taken. `overhead` is the host's part of it all."""
        batch, context = done.batch.size, done.batch.context
        verified = batch + sum(map(len, done.drafts)) if self.is_ragged else batch * done.width
        self.surprises += seconds > _SURPRISE * self.at(batch, context)(verified)
        if not done.is_disturbed:
            self.observe(batch, context, verified, seconds)
        if done.width == 1:
            return seconds
        plain = self.at(batch, context)(batch)
        if not (done.is_disturbed or self.is_ragged or self.is_timed(batch, context)):
            # Attention over a long context costs a GPU the same at any width.
            plain += max(0.0, seconds - overhead - self.curve(verified))
        return plain
