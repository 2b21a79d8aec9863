"""What the drafter's end needs from a model and its KV memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from spectre_runtime.request import Sampling


class Guess(NamedTuple):
    """The model's likeliest next tokens, best first, given a sampled request's noise."""

    tokens: Sequence[int]
    probabilities: Sequence[float]


class Cache(Protocol):
    """One sequence's KV."""

    length: int


class Feed(NamedTuple):
    cache: Any
    tokens: list[int]


class PreparedBurst(Protocol):
    def run(
        self,
        gained: Sequence[int],
        last_tokens: Sequence[int],
        steps: int,
        further: Callable[[list[list[float]]], int] | None,
    ) -> tuple[list[list[int]], float]:
        """Draft after runs of these lengths and last tokens. Returns the drafts, and seconds.

        `further` gets the probabilities of the drafts so far, and returns how many more to make.
        """

    def guesses(self) -> list[list[Guess]]:
        """What `run` drafted, in full."""


class DraftModel(Protocol):
    vocabulary: int
    most_sequences: int  # in one step
    longest_burst: int  # steps worth running without a look at the link
    prefill_chunk: int
    kv_cap: int  # tokens
    max_guesses: int  # that a sequence may hold, since it could not be rolled back further

    def open(self, sampling: Sampling | None = None) -> Cache | None:
        """A sequence whose guesses, and its branches', follow this sampling."""

    def fork(self, parent: Any, length: int) -> Cache | None:
        """A sequence that borrows up to `length` tokens. It is closed or promoted first."""

    def promote(self, branch: Any, parent: Any) -> None:
        """Close `parent`, and let `branch` own what it borrowed."""

    def truncate(self, cache: Any, length: int) -> None: ...

    def close(self, cache: Any) -> None: ...

    def reserve(self, cache: Any, length: int) -> bool: ...

    def run(self, feeds: Sequence[Feed], steps: int) -> tuple[list[list[Guess]], float]:
        """Feed the tokens, then each best guess. Returns `steps` guesses a feed, and seconds."""

    def prepare_burst(
        self, caches: Sequence[Any], committed: Sequence[int], unfed: Sequence[int], steps: int
    ) -> PreparedBurst | None:
        """For sequences that hold all but their last token, `unfed`. For express rounds only."""
