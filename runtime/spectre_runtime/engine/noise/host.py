"""Draws on a CPU. They are also what the kernel is checked against."""

import numpy
import torch
from torch import Tensor

from spectre_runtime.request import Sampling

TOP_K = 4  # the best token and its runners-up
# A logit above any that a model gives, and finite in every dtype.
WINNING_LOGIT = 6e4


def likeliest_tokens(logits: Tensor) -> Tensor:
    """[rows, 2 * TOP_K]: ids, then probabilities. float32 is exact for any vocabulary."""
    best = logits.softmax(-1).topk(TOP_K)
    return torch.cat([best.indices.float(), best.values.float().nan_to_num()], 1)


class HostNoise:
    """Holds the settings of each row of SGLang's request table. A greedy row has none.

    In every method, `positions` are those of the tokens that the model was fed.
    """

    def __init__(self) -> None:
        self.settings: dict[int, Sampling] = {}

    def assign(self, row: int, sampling: Sampling | None) -> None:
        if sampling:
            self.settings[row] = sampling
        else:
            self.settings.pop(row, None)

    def upload(self) -> None:
        """Call between `assign` and the next draw."""

    def sample(self, probs: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The target's tokens. Each of `rows` has an equal run of `probs`."""
        settings = map(self.settings.get, rows.repeat_interleave(len(probs) // len(rows)).tolist())
        tokens = []
        for own, sampling, at in zip(probs.numpy(), settings, positions.tolist(), strict=True):
            if sampling:
                columns, scores = _noisy_scores(own, sampling._replace(draft_share=1), at)
                tokens.append(columns[scores.argmax()])
            else:
                tokens.append(own.argmax())
        return torch.tensor(tokens, dtype=torch.int32)

    def top_tokens(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """As `likeliest_tokens`, of logits with noise. So a confidence means what it does there."""
        chosen = likeliest_tokens(logits)
        for n, (row, at) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
            if sampling := self.settings.get(row):
                columns, scores = _noisy_scores(_probs(logits[n], sampling), sampling, at)
                noisy = torch.from_numpy(scores).mul_(sampling.temperature)
                best = noisy.topk(count := min(TOP_K, len(columns))).indices
                chosen[n, :count] = torch.from_numpy(columns)[best]
                chosen[n, TOP_K:] = 0
                chosen[n, TOP_K : TOP_K + count] = noisy.softmax(0)[best].nan_to_num()
        return chosen

    def steer(
        self, logits: Tensor, rows: Tensor, positions: Tensor, ahead: int, ids: Tensor | None
    ) -> None:
        """Make each sample its row's best logit, for code that takes an argmax.

        `ahead` is added to the positions. `ids` are the columns' tokens in a reduced vocabulary.
        """
        for n, (row, at) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
            if sampling := self.settings.get(row):
                probs = _probs(logits[n], sampling)
                columns, scores = _noisy_scores(probs, sampling, at + ahead, ids)
                logits[n, columns[scores.argmax()]] = WINNING_LOGIT


def _probs(logits: Tensor, sampling: Sampling) -> numpy.ndarray:
    return (logits.float() / sampling.temperature).softmax(0).numpy()


def _noisy_scores(
    probs: numpy.ndarray, sampling: Sampling, position: int, ids: Tensor | None = None
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Some columns, and their log-probabilities plus noise. The best of them is the sample."""
    best = probs.max()
    # Tokens below the second bound sum to less than what top-p leaves out.
    least = min(best, max(best * sampling.min_p, (1 - sampling.top_p) / len(probs)))
    columns = numpy.flatnonzero(~(probs < least))  # all of them, if they are NaN
    probs, place = probs[columns], position + 1 - sampling.start
    noise = gumbel(sampling.seed, place, columns if ids is None else ids.numpy()[columns])
    with numpy.errstate(divide="ignore"):
        scores = numpy.log(probs) + sampling.draft_share * noise
    while True:
        above = numpy.flatnonzero(probs > probs[scores.argmax()])
        in_nucleus = sampling.top_p == 1 or probs[above].sum() <= sampling.top_p
        if in_nucleus and len(above) < sampling.top_k:
            return columns, scores
        columns, probs, scores = columns[above], probs[above], scores[above]


def gumbel(seed: int, place: int, tokens: numpy.ndarray) -> numpy.ndarray:
    """From the bits of SGLang's `murmur_hash32`, which this build has only for GPUs."""
    words = numpy.array([[seed], [seed >> 32], [place]]).astype(numpy.uint32)
    state = numpy.zeros(1, numpy.uint32)
    for word in (*words, tokens.astype(numpy.uint32)):
        state = _rotate(state ^ _rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    # Small values win, since those are the ones that float32 holds finely.
    uniform = numpy.minimum((state.astype(numpy.float32) + 0.5) * 2**-32, 1 - 2**-24)
    return -numpy.log(-numpy.log1p(-uniform))


def _rotate(words: numpy.ndarray, bits: int) -> numpy.ndarray:
    return words << bits | words >> 32 - bits
