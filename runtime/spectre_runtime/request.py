"""A running request, as the target's draft sources see it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: list[int]  # the prompt and the committed answer; it only grows
    prompt_len: int
    max_len: int  # the length at which it finishes
    tenant: Hashable = None  # equal ones draft from each other's answers; None shares nothing

    @property
    def max_drafts(self) -> int:
        """The most drafts that could still be committed."""
        return max(0, self.max_len - len(self.tokens) - 1)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
