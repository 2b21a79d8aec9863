"""A running request, as the target's draft sources see it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta

SEED_BITS = 53  # what float64 holds
MAX_TEMPERATURE = 1e9


class Sampling(NamedTuple):
    """What a drafter needs to draw as the target does. It crosses the link, hence the limits."""

    seed: Annotated[int, Meta(ge=0, lt=1 << SEED_BITS)]  # a secret, and never the client's `seed`
    temperature: Annotated[float, Meta(gt=0, le=MAX_TEMPERATURE)]
    top_k: Annotated[int, Meta(ge=1, le=1 << 30)]
    top_p: Annotated[float, Meta(gt=0, le=1)]
    min_p: Annotated[float, Meta(ge=0, le=1)]
    # The position of the answer's first token in the holder's own context. Noise goes by the place
    # in the answer, since a drafter's prompt may be compressed, or lack an image's tokens.
    start: Annotated[int, Meta(gt=-(1 << 31), lt=1 << 31)] = 0
    # The share of the noise that drafts take. A weaker model is less sure than the target, so all
    # of it would pull drafts too far. This default suits a typical one, and heads.
    draft_share: Annotated[float, Meta(ge=0, le=1)] = 0.75

    def for_agreement(self, agreement: float) -> "Sampling":
        """Misses grow with the error in a drafter's logits, and what to drop with its square."""
        return self._replace(draft_share=max(0.5, 1 - 4 * (1 - agreement) ** 2))


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: list[int]  # the prompt and the committed answer; it only grows
    prompt_len: int
    max_len: int  # the length at which it finishes
    tenant: Hashable = None  # equal ones draft from each other's answers; None shares nothing
    sampling: Sampling | None = None  # None if its drafts are to be greedy

    @property
    def max_drafts(self) -> int:
        """The most drafts that could still be committed."""
        return max(0, self.max_len - len(self.tokens) - 1)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
