"""A request as the target's end sees it: what its drafter holds, and the drafts that came back."""

from spectre_runtime.estimators.acceptance import RequestAcceptance
from spectre_runtime.link.protocol.compression import hidden_span, without
from spectre_runtime.link.protocol.messages import Chain
from spectre_runtime.link.protocol.passages import Passages
from spectre_runtime.request import Request
from spectre_runtime.tuning import Tuning

_NO_DRAFTS = Chain([], [])


class RemoteRequest(Request):
    """It shares its list of tokens with the request that it stands for."""

    def __init__(self, request: Request, lost_before: float) -> None:
        super().__init__(request.id, request.tokens, request.prompt_len, request.max_len)
        self.lost_before = lost_before  # the wait budget's `lost` as it opened
        self.acceptance = RequestAcceptance()
        self.diverged = False  # from everything that the drafter sent for this round
        self.rest_until = 0  # the round before which it is not offered to a drafter again
        self.wants_compression = False  # as the planner of mode `auto` has it
        self.was_refused = False  # for lack of room, so it is compressed from then on
        self.forget_drafter()

    def forget_drafter(self) -> None:
        self.chains: list[Chain] = []  # each continues `tokens`
        self.synced_len = 0  # committed tokens that the drafter has been told of
        self.hidden_spans: list[range] = []  # positions compressed out of the drafter's context
        self.num_hidden = 0
        self.passages: Passages | None = None
        self.new_start: list[int] = []  # of the drafter's context, for the next Sync to carry
        self._wanted_compression = False  # when those were chosen
        self.is_prefilled = False  # the drafter has prefilled the prompt

    @property
    def must_switch(self) -> bool:
        """Whether its drafter holds it in another form than the planner now wants."""
        has_changed = self.wants_compression != self._wanted_compression
        return has_changed and self.synced_len > 0 and not self.was_refused

    def middle(self, tuning: Tuning, capacity: int, critical: bool = False) -> range | None:
        """As many tokens as would be hidden if it were sent now. None if it cannot be."""
        wanted = self.was_refused or (self.wants_compression if tuning.mode == "auto" else critical)
        return hidden_span(tuning, self.prompt_len, len(self.tokens), capacity, wanted)

    def hide(self, tuning: Tuning, middle: range) -> None:
        if middle and tuning.compression_keeps == "passages":
            self.passages = Passages(self.tokens, middle)
        self.hidden_spans = self.passages.hidden_spans if self.passages else [middle]
        self.num_hidden = sum(map(len, self.hidden_spans))
        self._wanted_compression = self.wants_compression

    def follow_answer(self) -> None:
        if self.passages and self.passages.follow():
            self.hidden_spans = self.passages.hidden_spans
            self.new_start = without(self.tokens, self.hidden_spans, self.passages.end)

    def planned_hidden(self, tuning: Tuning, capacity: int) -> int:
        """`num_hidden` once it has been sent in the form that is wanted."""
        if self.synced_len and not self.must_switch:
            return self.num_hidden
        middle = self.middle(tuning, capacity)
        return len(self.tokens) if middle is None else len(middle)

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
