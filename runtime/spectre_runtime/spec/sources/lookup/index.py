"""Where n-grams last occurred, in a hash table of fixed size.

A newer n-gram may overwrite an older one, and nothing is ever deleted. So a position is only a
hint, and the caller compares the tokens there. That keeps memory and the time of a query constant.
"""

import secrets
from collections.abc import Sequence

import numpy

NGRAM_SIZES = (1, 2, 4, 8)
LONGEST_NGRAM = NGRAM_SIZES[-1]
TABLE_BITS = 23  # of four-byte positions, so 32 MiB

_MASK = (1 << 64) - 1
_FEWEST_FOR_NUMPY = 12  # positions; below that its fixed costs exceed a loop's


class NgramIndex:
    """A `scope` is any number that tells one text from the others."""

    def __init__(self, bits: int = TABLE_BITS, seed: int | None = None) -> None:
        self._table = numpy.zeros(1 << bits, numpy.int32)
        self._cells = self._table.data  # far quicker than the array for one cell
        self._shift = 64 - bits
        # Secret, so that no client can aim its text at another's cells.
        self._factor = (secrets.randbits(64) if seed is None else seed) & _MASK | 1

    def add(
        self, scope: int, tokens: Sequence[int], start: int, stop: int, offset: int = 0
    ) -> None:
        """Record the n-grams that precede each of `tokens[start:stop]`, at `offset` + its index."""
        if stop - start < _FEWEST_FOR_NUMPY:
            for position in range(start, stop):
                for cell in self._cells_of(scope, tokens, position):
                    self._cells[cell] = offset + position
            return
        first = max(0, start - LONGEST_NGRAM)
        values = numpy.array(tokens[first:stop], numpy.int64).view(numpy.uint64)
        positions = numpy.arange(start, stop)
        state = numpy.full(len(positions), self._seed(scope), numpy.uint64)
        for size in range(1, LONGEST_NGRAM + 1):
            if len(positions) and positions[0] < size:
                positions, state = positions[size - positions[0] :], state[size - positions[0] :]
            state = (state + values[positions - size - first]) * numpy.uint64(self._factor)
            if size in NGRAM_SIZES:
                self._table[state >> numpy.uint64(self._shift)] = positions + offset

    def find(self, scope: int, tokens: Sequence[int]) -> list[int]:
        """Positions that may follow the last n-grams of `tokens`, the shortest n-gram's first."""
        cells = self._cells
        return [cells[cell] for cell in self._cells_of(scope, tokens, len(tokens))]

    def _cells_of(self, scope: int, tokens: Sequence[int], position: int) -> list[int]:
        state, factor, cells = self._seed(scope), self._factor, []
        for size in range(1, min(position, LONGEST_NGRAM) + 1):
            state = (state + tokens[position - size]) * factor & _MASK
            if size in NGRAM_SIZES:
                cells.append(state >> self._shift)
        return cells

    def _seed(self, scope: int) -> int:
        return (scope + 1) * self._factor & _MASK
