"""The answers of finished requests, which later requests of the same tenant may match."""

import secrets
from collections.abc import Hashable, Sequence

import numpy

from spectre_runtime.spec.sources.lookup.index import NgramIndex

CAPACITY = 1 << 20  # tokens, each with the scope of its answer, so 12 MiB
LONGEST_ANSWER = 4096  # tokens of one answer's end that are kept, which bounds the time to add it
END = -1  # stands before and after each answer


class AnswerHistory:
    """A ring in which the newest answers replace the oldest."""

    def __init__(self, index: NgramIndex, capacity: int = CAPACITY) -> None:
        self._index = index
        self._tokens = numpy.zeros(capacity, numpy.int32)
        self._scopes = numpy.zeros(capacity, numpy.int64)
        self.tokens, self.scopes = self._tokens.data, self._scopes.data
        self._next = 0
        self.clear()

    def clear(self) -> None:
        """Every tenant gets a new scope, so nothing that is stored can match again."""
        self._salt = secrets.randbits(62)

    def scope_of(self, tenant: Hashable) -> int:
        return hash((self._salt, tenant))

    def add(self, scope: int, tokens: Sequence[int], start: int) -> None:
        """Keep `tokens[start:]`."""
        longest = min(LONGEST_ANSWER, len(self._tokens) - 2)
        answer = tokens[max(start, len(tokens) - longest) :]
        if self._next + len(answer) + 2 > len(self._tokens):
            self._next = 0
        first, self._next = self._next, self._next + len(answer) + 1
        self._tokens[first : self._next + 1] = [END, *answer, END]
        self._scopes[first : self._next + 1] = scope
        self._index.add(scope, answer, 1, len(answer), offset=first + 1)
