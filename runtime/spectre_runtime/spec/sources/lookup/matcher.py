"""Finds the longest earlier occurrence of one request's last tokens, and what followed it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from spectre_runtime.spec.sources.lookup.history import END, AnswerHistory
from spectre_runtime.spec.sources.lookup.index import LONGEST_NGRAM, NgramIndex

LONGEST_MATCH = 32  # tokens compared; a longer match predicts no better
# A match that has held this long is followed without a search.
_FOLLOWED_FROM = 2 * LONGEST_NGRAM
# An edit often replaces or drops a few tokens, after which the copy goes on.
_RESUMES_WITHIN = 6
_INDEXED_WITH_A_QUERY = 256  # new tokens; more wait for the next query


class Match(NamedTuple):
    position: int  # of the token that followed the occurrence
    length: int
    in_history: bool  # else in the request's own prompt and output
    support: int = 0  # other occurrences that went on with the same token, less those that did not


class Matcher:
    def __init__(
        self,
        index: NgramIndex,
        history: AnswerHistory | None,
        tokens: list[int],
        scope: int,
        tenant: Hashable,
    ) -> None:
        """`tokens` is the request's own list, which grows."""
        self._index, self._history, self._tokens = index, history, tokens
        self._scope, self._tenant = scope, tenant
        self._indexed = range(len(tokens), len(tokens))
        self._match: Match | None = None
        self._matched_at = -1  # the request's length then
        self._left_off: tuple[Match, int] | None = None  # the last long match, and the length then

    @property
    def has_indexed_prompt(self) -> bool:
        return self._indexed.start == 0

    def index_more(self, most: int) -> int:
        """Index up to `most` tokens, the latest first. Returns how many."""
        start, stop = self._indexed.start, self._indexed.stop
        new_stop = min(len(self._tokens), stop + most)
        new_start = max(0, start - (most - (new_stop - stop)))
        if new_start < start:
            self._index.add(self._scope, self._tokens, new_start, start)
        if stop < new_stop:
            self._index.add(self._scope, self._tokens, stop, new_stop)
        self._indexed = range(new_start, new_stop)
        return len(self._indexed) - (stop - start)

    def match(self) -> Match | None:
        tokens, last = self._tokens, self._match
        gained = len(tokens) - self._matched_at
        if not gained:
            return last
        if last and last.length > 1:
            agreed = self._agreement(last, tokens[self._matched_at :][:LONGEST_MATCH])
            moved = last._replace(position=last.position + agreed, length=last.length + agreed)
            if moved.length >= LONGEST_NGRAM // 2:
                self._left_off = moved, self._matched_at + agreed
            if agreed == gained and moved.length >= _FOLLOWED_FROM and self.after(moved, 1):
                self._match, self._matched_at = moved._replace(support=0), len(tokens)
                return self._match
        self._match, self._matched_at = self._search(), len(tokens)
        return self._match

    def match_after(self, drafts: list[int]) -> Match | None:
        """As if the request had committed these too."""
        self._tokens += drafts
        try:
            return self._best(self._candidates())
        finally:
            del self._tokens[-len(drafts) :]

    def after(self, match: Match, most: int) -> list[int]:
        """The tokens that followed. Those that reach the request's end repeat, as a loop would."""
        if not match.in_history:
            following = self._tokens[match.position : match.position + most]
            return (following * most)[:most] if len(following) < most else following
        assert self._history is not None
        following = self._history.tokens[match.position : match.position + most].tolist()
        if self._history.scopes[match.position] != self._history.scope_of(self._tenant):
            return []  # written over, or flushed
        return following[: following.index(END)] if END in following else following

    def _agreement(self, match: Match, tokens: Sequence[int]) -> int:
        expected = self.after(match, len(tokens))
        if expected == tokens:
            return len(tokens)
        return next((i for i, token in enumerate(expected) if token != tokens[i]), len(expected))

    def _search(self) -> Match | None:
        self.index_more(min(_INDEXED_WITH_A_QUERY, len(self._tokens) - self._indexed.stop))
        return self._best(self._candidates())

    def _candidates(self) -> list[Match]:
        tokens, history = self._tokens, self._history
        own = dict.fromkeys(self._index.find(self._scope, tokens))
        shared: dict[int, None] = {}
        if history is not None:
            scope = history.scope_of(self._tenant)
            found = self._index.find(scope, tokens)[1:]  # one token says too little there
            shared = {
                p: None for p in found if p < len(history.scopes) and history.scopes[p] == scope
            }
        if self._left_off and len(tokens) - self._left_off[1] <= _RESUMES_WITHIN:
            left, near = self._left_off[0], range(1, _RESUMES_WITHIN + 1)
            following = self.after(left, _RESUMES_WITHIN)
            resumed = [left.position + n for n in near if following[n - 1 : n] == tokens[-1:]]
            (shared if left.in_history else own).update(dict.fromkeys(resumed[:1]))
        matches = [Match(p, _shared_end(tokens, p, tokens), False) for p in own if p < len(tokens)]
        if history is not None:
            matches += [Match(p, _shared_end(history.tokens, p, tokens), True) for p in shared]
        return [match for match in matches if match.length]

    def _best(self, matches: list[Match]) -> Match | None:
        """The longest. Of equals the last, which is where an earlier match left off, if any."""
        if not matches:
            return None
        best = max(reversed(matches), key=lambda match: match.length)
        if len(matches) == 1:
            return best
        first = self.after(best, 1)
        rivals = [m for m in matches if m is not best and 2 * m.length >= best.length]
        return best._replace(support=sum(1 if self.after(m, 1) == first else -1 for m in rivals))


def _shared_end(text: Sequence[int], position: int, tokens: Sequence[int]) -> int:
    """How many tokens before `text[position]` equal the last ones of `tokens`."""
    most, length = min(position, len(tokens), LONGEST_MATCH), 0
    while length < most and text[position - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
