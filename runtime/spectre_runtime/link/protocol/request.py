"""A request as the target's end sees it: its committed tokens, and the drafts that follow them."""

from collections.abc import Hashable, Sequence

from spectre_runtime.estimators.acceptance import RequestAcceptance
from spectre_runtime.link.protocol.messages import Chain


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


class Request:
    def __init__(
        self, number: int, tokens: list[int], prompt_len: int, max_len: int, tenant: Hashable = None
    ) -> None:
        self.id = number
        self.tokens = tokens
        self.prompt_len = prompt_len
        self.max_len = max_len  # the length at which it finishes
        self.tenant = tenant  # equal ones draft from each other's answers; None shares nothing
        self.acceptance = RequestAcceptance()
        self.chains: list[Chain] = []  # each continues `tokens`
        self.diverged = False  # from everything that the drafter sent for this round
        self.synced_len = 0  # committed tokens that the drafter has been told of
        self.compressed_span = range(0)  # positions compressed out of the drafter's context
        self.is_prefilled = False  # the drafter has prefilled the prompt
        self.rest_until = 0  # the round before which it is not offered to a drafter again
        self.lost_before = 0.0  # the wait budget's `lost` as it opened

    @property
    def drafts(self) -> Chain:
        return self.chains[0] if self.chains else _NO_DRAFTS

    @property
    def max_drafts(self) -> int:
        """The most drafts that could still be committed."""
        return max(0, self.max_len - len(self.tokens) - 1)

    def commit(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._follow(self.chains, tokens)

    def offer(self, chains: list[Chain]) -> None:
        """Take chains that continue the tokens sent, of which there may be more by now."""
        self.is_prefilled = True
        self._follow(chains, self.tokens[self.synced_len :])

    def forget_drafter(self) -> None:
        self.synced_len, self.compressed_span, self.is_prefilled, self.chains = (
            0,
            range(0),
            False,
            [],
        )

    def _follow(self, chains: list[Chain], tokens: list[int]) -> None:
        taken = len(tokens)
        agreeing = [
            chain for chain in chains if chain.tokens[:taken] == tokens[: len(chain.tokens)]
        ]
        self.diverged = bool(chains) and not agreeing
        self.chains = [
            Chain(chain.tokens[taken:], chain.confidence[taken:]) if taken else chain
            for chain in agreeing
            if len(chain.tokens) > taken
        ]


_NO_DRAFTS = Chain([], [])
