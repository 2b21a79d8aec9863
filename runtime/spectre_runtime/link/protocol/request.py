"""A request as the target's end sees it: what its drafter holds, and the drafts that came back."""

from spectre_runtime.estimators.acceptance import RequestAcceptance
from spectre_runtime.link.protocol.messages import Chain
from spectre_runtime.request import Request

_NO_DRAFTS = Chain([], [])


class RemoteRequest(Request):
    """It shares its list of tokens with the request that it stands for."""

    def __init__(self, request: Request, lost_before: float) -> None:
        super().__init__(request.id, request.tokens, request.prompt_len, request.max_len)
        self.lost_before = lost_before  # the wait budget's `lost` as it opened
        self.acceptance = RequestAcceptance()
        self.diverged = False  # from everything that the drafter sent for this round
        self.rest_until = 0  # the round before which it is not offered to a drafter again
        self.forget_drafter()

    def forget_drafter(self) -> None:
        self.chains: list[Chain] = []  # each continues `tokens`
        self.synced_len = 0  # committed tokens that the drafter has been told of
        self.compressed_span = range(0)  # positions compressed out of the drafter's context
        self.is_prefilled = False  # the drafter has prefilled the prompt

    @property
    def drafts(self) -> Chain:
        return self.chains[0] if self.chains else _NO_DRAFTS

    def offer(self, chains: list[Chain]) -> None:
        """Take chains that continue the tokens sent, of which there may be more by now."""
        self.is_prefilled, self.chains = True, chains
        self.follow(self.tokens[self.synced_len :])

    def follow(self, tokens: list[int]) -> None:
        """Keep the rest of each chain that agrees with these newly committed tokens."""
        taken = len(tokens)
        agreeing = [c for c in self.chains if c.tokens[:taken] == tokens[: len(c.tokens)]]
        self.diverged = bool(self.chains) and not agreeing
        self.chains = [
            Chain(chain.tokens[taken:], chain.confidence[taken:]) if taken else chain
            for chain in agreeing
            if len(chain.tokens) > taken
        ]
