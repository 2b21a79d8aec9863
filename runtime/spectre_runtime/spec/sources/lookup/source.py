"""Drafts from the longest match of a request's last tokens in text that the target has seen."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spectre_runtime.request import Request, common_prefix
from spectre_runtime.spec.round import Round
from spectre_runtime.spec.sources.base import NO_PROPOSAL, DraftSource, Proposal
from spectre_runtime.spec.sources.lookup.history import AnswerHistory
from spectre_runtime.spec.sources.lookup.index import NgramIndex
from spectre_runtime.spec.sources.lookup.matcher import Match, Matcher
from spectre_runtime.spec.sources.lookup.odds import MatchOdds, RequestOdds
from spectre_runtime.tuning import Tuning

INDEXED_BESIDE_A_PASS = 4096  # tokens of prompts, which take about half a millisecond
_LEAST_GAIN = 0.02  # a less likely draft earns its place in no pass
_LEAST_GAIN_TO_EXTEND = 0.3


@dataclass(slots=True)
class _RequestState:
    matcher: Matcher
    odds: RequestOdds = field(default_factory=RequestOdds)
    has_proposed: bool = False


class LookupSource(DraftSource):
    name = "lookup"

    def __init__(self, index: NgramIndex | None = None) -> None:
        self._index = index or NgramIndex()
        self._history = AnswerHistory(self._index)
        self._odds = MatchOdds()
        self._states: dict[Request, _RequestState] = {}
        self._unindexed: deque[Request] = deque()  # running requests whose prompts are not done
        self._proposed: dict[Request, tuple[Match, Proposal]] = {}  # since the last commit

    def is_instant(self, tuning: Tuning) -> bool:
        return tuning.uses_lookup

    def open(self, request: Request) -> None:
        history = None if request.tenant is None else self._history
        matcher = Matcher(self._index, history, request.tokens, request.id, request.tenant)
        self._states[request] = _RequestState(matcher)
        self._unindexed.append(request)

    def propose(self, request: Request, most: int) -> Proposal:
        state = self._states.get(request)
        if state is None or most <= 0:  # under overlap, a request may end while it is in a round
            return NO_PROPOSAL
        state.has_proposed = True
        match = state.matcher.match()
        if match is None:
            return NO_PROPOSAL
        proposal = self._following(state, match, most, reach=1.0)
        self._proposed[request] = match, proposal
        return proposal

    def extend(self, request: Request, proposal: Proposal, most: int) -> Proposal:
        state, (tokens, gains) = self._states.get(request), proposal
        if state is None or not tokens or len(tokens) >= most or gains[-1] < _LEAST_GAIN_TO_EXTEND:
            return proposal
        match = state.matcher.match_after(tokens)
        if match is None:
            return proposal
        more = self._following(state, match, most - len(tokens), gains[-1])
        return Proposal(tokens + more.tokens, gains + more.gains)

    def committing(self, done: Round, runs: Sequence[list[int]]) -> Callable[[], None]:
        proposed, self._proposed = self._proposed, {}

        def learn() -> None:
            """A run shows whether a proposal was right, even one that was not verified."""
            for request, run in zip(done.rows, runs, strict=True) if proposed else ():
                if request in proposed and request in self._states:
                    match, (tokens, _) = proposed[request]
                    hits = common_prefix(tokens, run)
                    trials = min(hits + 1, len(tokens), len(run))
                    self._odds.score(match, hits, trials, self._states[request].odds)

        return learn

    def work_ahead(self) -> None:
        budget = INDEXED_BESIDE_A_PASS
        while self._unindexed and budget > 0:
            matcher = self._states[self._unindexed[0]].matcher
            budget -= matcher.index_more(budget)
            if matcher.has_indexed_prompt:
                self._unindexed.popleft()
            else:
                self._unindexed.rotate(-1)  # so that a long prompt holds no other up

    def release(self, request: Request) -> None:
        state = self._states.pop(request, None)
        if state is None:
            return
        self._proposed.pop(request, None)
        if not state.matcher.has_indexed_prompt:
            self._unindexed.remove(request)
        # With no proposal, lookup was off or could not pay.
        if request.tenant is not None and state.has_proposed:
            scope = self._history.scope_of(request.tenant)
            self._history.add(scope, request.tokens, request.prompt_len)

    def flush(self) -> None:
        self._history.clear()

    def _following(self, state: _RequestState, match: Match, most: int, reach: float) -> Proposal:
        gains = self._odds.gains(match, most, state.odds, reach, _LEAST_GAIN)
        tokens = state.matcher.after(match, len(gains))
        return Proposal(tokens, gains[: len(tokens)])
