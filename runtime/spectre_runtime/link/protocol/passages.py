"""The passages of a long prompt that share rare n-grams with its question or with the answer."""

from collections.abc import Sequence
from functools import cached_property

import numpy

_BLOCK = 16  # tokens that are kept or hidden together
_HEAD_SHARE, _TAIL_SHARE = 0.1, 0.15  # of what is kept
# The question is taken to be the prompt's end. Weights go by the distance from there.
_QUESTION = 96
_QUESTION_WEIGHTS = numpy.r_[0.5 * numpy.exp(-numpy.arange(_QUESTION) / 20), 0.0]
# A token that also occurs just before it is probably the document's, and not the question's.
_NEAR, _NEAR_COUNTS_AS = 256, 8
_RECENT = 24  # tokens of the answer, weighed in the order of the text
_ANSWER_WEIGHTS = numpy.outer([0.5, 1.0, 1.0], numpy.exp(numpy.arange(1 - _RECENT, 1) / 12))
_RARE = 8  # occurrences at most
# A match lifts the blocks around it, and those after it more, since an answer reads on.
_REACH = 24
_SPREAD = numpy.r_[0.6 ** numpy.arange(_REACH, 0, -1), 0.85 ** numpy.arange(_REACH + 1)]
# Other passages cost a prefill, so they are taken only once the kept ones score this much less.
_STALE = 0.8
_ID_BITS = 18
_ID_MASK = (1 << _ID_BITS) - 1
_UNUSED_BITS = numpy.array([[2 * _ID_BITS], [_ID_BITS], [0]])  # of a key, by n-gram size


class Passages:
    def __init__(self, tokens: Sequence[int], middle: range) -> None:
        """Hides at least as many of `tokens` as `middle`, and always the same number."""
        kept, self.end = 2 * middle.start, middle.stop + middle.start
        self._tokens = tokens
        self._start = round(kept * _HEAD_SHARE)
        self._blocks = (self.end - self._start - round(kept * _TAIL_SHARE)) // _BLOCK
        self._num_kept = self._blocks + len(middle) // -_BLOCK
        self._followed = self.end
        self.is_indexed = False
        self.hidden_spans = [middle]
        if self._num_kept > 0:
            self._ids = numpy.fromiter(tokens, numpy.int64, self.end) & _ID_MASK
            self._question = self._by_block(numpy.arange(self.end), _question_matches(self._ids))
            self._keep(self._best(self._question)[0])

    @property
    def unfollowed(self) -> int:
        """Tokens of the answer that `follow` has yet to see."""
        return len(self._tokens) - self._followed if self._num_kept > 0 else 0

    def follow(self) -> bool:
        """Keep other passages if the answer has turned to them. Returns whether it has."""
        recent = numpy.array(self._tokens[-_RECENT - 2 :], numpy.int64) & _ID_MASK
        keys, (known, places) = _trigram_keys(recent), self._index
        self._followed, lowest = len(self._tokens), keys >> _UNUSED_BITS << _UNUSED_BITS
        first, stop = known.searchsorted([lowest, lowest + (1 << _UNUSED_BITS)])
        counts = numpy.where(stop - first <= _RARE, stop - first, 0)
        sizes, ages, nth = numpy.nonzero(counts[..., None] > numpy.arange(_RARE))
        is_answer = numpy.arange(len(keys), 0, -1) <= len(self._tokens) - self.end
        shares = _ANSWER_WEIGHTS[:, -len(keys) :] * is_answer / numpy.maximum(counts, 1)
        matches = self._by_block(places[first[sizes, ages] + nth], shares[sizes, ages])
        best, scores = self._best(self._question + matches)
        if is_stale := scores[self._kept].sum() < _STALE * scores[best].sum():
            self._keep(best)
        return bool(is_stale)

    @cached_property
    def _index(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """The prompt's trigrams in order, and where each ends."""
        keys = _trigram_keys(self._ids)
        self.is_indexed = True
        del self._ids
        order = keys.argsort().astype(numpy.int32)
        return keys[order], order + 2

    def _by_block(self, places: numpy.ndarray, weights: numpy.ndarray) -> numpy.ndarray:
        blocks = numpy.maximum(0, (places - self._start) // _BLOCK + 1)
        return numpy.bincount(blocks, weights, self._blocks + 1)[1 : self._blocks + 1]

    def _best(self, matches: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
        """The blocks to keep, and every block's score."""
        scores = numpy.convolve(matches, _SPREAD)[_REACH:-_REACH]
        return scores.argpartition(-self._num_kept)[-self._num_kept :], scores

    def _keep(self, blocks: numpy.ndarray) -> None:
        is_hidden = numpy.ones(self._blocks, numpy.int8)
        self._kept, is_hidden[blocks] = blocks, 0
        edges = self._start + _BLOCK * numpy.flatnonzero(numpy.diff(is_hidden, prepend=0, append=0))
        self.hidden_spans = [range(*pair) for pair in edges.reshape(-1, 2).tolist()]


def _trigram_keys(ids: numpy.ndarray) -> numpy.ndarray:
    """The last token counts most, so that keys which end in the same n-gram sort together."""
    return ids[2:] << 2 * _ID_BITS | ids[1:-1] << _ID_BITS | ids[:-2]


def _question_matches(ids: numpy.ndarray) -> numpy.ndarray:
    """Each token of the question shares its weight among its occurrences in the rest."""
    question, distances = numpy.unique(ids[::-1][:_QUESTION], return_index=True)
    table = numpy.full(_ID_MASK + 1, _QUESTION, numpy.uint8)
    table[question] = distances
    found = table[ids[:-_QUESTION]].astype(numpy.intp)
    counts, near = (numpy.bincount(x, minlength=_QUESTION + 1) for x in (found, found[-_NEAR:]))
    shares = _QUESTION_WEIGHTS / numpy.maximum(counts + _NEAR_COUNTS_AS * near, 1)
    return numpy.r_[shares[found], numpy.zeros(len(ids) - len(found))]
