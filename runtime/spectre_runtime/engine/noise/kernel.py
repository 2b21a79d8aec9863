"""Draws on a GPU: one launch, which a graph can hold, with no copy of the logits.

A row's settings are read as it runs. So one graph serves every batch, and a greedy row skips the
noise. A row takes one pass over the vocabulary, and one more if it has a filter.
"""

import torch
import triton
import triton.language as tl
from sglang.kernels.ops.sampling.murmur_hash import fmix32, murmur3_mix
from torch import Tensor

from spectre_runtime.engine.noise.host import TOP_K, WINNING_LOGIT, HostNoise
from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.request import Sampling

_MAX_BLOCK, _WARPS = 4096, 32
_GREEDY = Sampling(seed=0, temperature=1.0, top_k=1, top_p=1.0, min_p=0.0)

_COLUMNS = tl.constexpr(len(Sampling._fields))  # of the table
_TOP_K, _WINNING_LOGIT = tl.constexpr(TOP_K), tl.constexpr(WINNING_LOGIT)
_LOWEST = tl.constexpr(-1e38)  # finite, so that differences are never NaN
_SAMPLE, _TOP_TOKENS, _STEER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class DeviceNoise(HostNoise):
    def __init__(self, rows: int, device: str) -> None:
        super().__init__()
        self._device = device
        self._table = to_device([_GREEDY], device, torch.float64).repeat(rows, 1)
        self._changed: set[int] = set()

    def assign(self, row: int, sampling: Sampling | None) -> None:
        if sampling != self.settings.get(row):
            self._changed.add(row)
        super().assign(row, sampling)

    def upload(self) -> None:
        if self._changed:
            entries = [(row, *self.settings.get(row, _GREEDY)) for row in self._changed]
            uploaded = to_device(entries, self._device, torch.float64)
            self._table.index_copy_(0, uploaded[:, 0].long(), uploaded[:, 1:])
            self._changed.clear()

    def sample(self, probs: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        tokens = probs.new_empty(len(probs), dtype=torch.int32)
        self._launch(_SAMPLE, probs, tokens, rows, positions, width=len(probs) // len(rows))
        return tokens

    def top_tokens(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        chosen = logits.new_empty((len(logits), 2 * TOP_K), dtype=torch.float32)
        self._launch(_TOP_TOKENS, logits, chosen, rows, positions)
        return chosen

    def steer(
        self, logits: Tensor, rows: Tensor, positions: Tensor, ahead: int, ids: Tensor | None
    ) -> None:
        self._launch(_STEER, logits, None, rows, positions, ahead=ahead, ids=ids)

    def _launch(
        self,
        use: tl.constexpr,
        values: Tensor,
        out: Tensor | None,
        rows: Tensor,
        positions: Tensor,
        width: int = 1,
        ahead: int = 0,
        ids: Tensor | None = None,
    ) -> None:
        count, size = values.shape
        block = min(_MAX_BLOCK, triton.next_power_of_2(size))
        where = rows.long().contiguous(), positions.long().contiguous(), width, ahead
        _draw[(count,)](
            values, values.stride(0), size, ids, out, self._table, *where, use.value, block,
            num_warps=_WARPS,
        )  # fmt: skip


# Specialising on these would compile again in the middle of serving.
@triton.jit(do_not_specialize=["rows", "positions", "width", "ahead"])
def _draw(
    values, stride, size, ids, out, table, rows, positions, width, ahead,
    use: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """`values` are probabilities for `_SAMPLE`, and logits otherwise."""
    n = tl.program_id(0)
    values += n.to(tl.int64) * stride
    entry = table + tl.load(rows + n // width) * _COLUMNS
    top_k = tl.load(entry + 2).to(tl.int32)
    if use == _STEER:  # noqa: SIM102 (decided as it compiles)
        if top_k == 1:
            return
    seed, start = tl.load(entry).to(tl.int64), tl.load(entry + 5).to(tl.int64)
    temperature = tl.load(entry + 1).to(tl.float32)
    scale = temperature * tl.load(entry + 6).to(tl.float32)  # of a draft's noise
    top_p, min_p = tl.load(entry + 3).to(tl.float32), tl.load(entry + 4).to(tl.float32)
    place = tl.load(positions + n) + ahead + 1 - start
    state = _mix(_mix(_mix(tl.full((), 0, tl.uint32), seed), seed >> 32), place)
    is_filtered = (top_k > 1) & ((top_k < size) | (top_p < 1) | (min_p > 0))

    # Each lane keeps the best score of its columns, and their sum of exp(score - best).
    best, columns = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.int32)
    total = tl.zeros((block,), tl.float32)
    floor, is_drawing = tl.full((), float("-inf"), tl.float32), tl.full((), 1, tl.int1)
    while is_drawing:
        best, total = tl.full((block,), _LOWEST, tl.float32), tl.zeros((block,), tl.float32)
        for first in range(0, size, block):
            at = first + tl.arange(0, block)
            value = tl.load(values + at, at < size, float("-inf")).to(tl.float32)
            score = value
            if top_k > 1:
                noise = _gumbel(state, at if ids is None else tl.load(ids + at, at < size, 0))
                score = tl.log(value) + noise if use == _SAMPLE else value + scale * noise
            score = tl.where(value > floor, score, float("-inf"))
            is_better = score > best
            if use == _TOP_TOKENS:
                ratio = tl.exp(-tl.abs(score - best))
                total = tl.where(is_better, total * ratio + 1, total + ratio)
            best, columns = tl.where(is_better, score, best), tl.where(is_better, at, columns)
        is_drawing = is_filtered
        if is_filtered:
            own = tl.load(values + _first_best(best, columns, size)).to(tl.float32)
            count, share, peak = _likelier(values, size, own, temperature, use, block)
            is_out = (count >= top_k) | ((share > top_p) & (top_p < 1)) | (peak * min_p > 1)
            # The floor must rise, so that the loop ends whatever the values are.
            is_drawing = is_out & (count > 0) & (own > floor)
            floor = own

    if use == _SAMPLE:
        tl.store(out + n, _first_best(best, columns, size))
    elif use == _STEER:
        tl.store(values + _first_best(best, columns, size), _WINNING_LOGIT)
    else:
        # A runner-up is missed if it shares a lane with a better token, about once in 700 rows.
        top = tl.max(best)
        normaliser = tl.sum(total * tl.exp(best - top))
        for rank in tl.static_range(_TOP_K):
            column = _first_best(best, columns, size)
            chance = tl.exp(tl.max(best) - top) / normaliser
            tl.store(out + 2 * _TOP_K * n + rank, column.to(tl.float32))
            tl.store(out + 2 * _TOP_K * n + _TOP_K + rank, tl.where(chance <= 1, chance, 0.0))
            best = tl.where(columns == column, _LOWEST, best)


@triton.jit
def _likelier(values, size, own, temperature, use: tl.constexpr, block: tl.constexpr):
    """The number of tokens above `own`, their probability, and the likeliest's over its own."""
    count, above = tl.zeros((block,), tl.int32), tl.zeros((block,), tl.float32)
    total, peak = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    for first in range(0, size, block):
        at = first + tl.arange(0, block)
        value = tl.load(values + at, at < size, float("-inf")).to(tl.float32)
        weight = tl.maximum(value, 0.0) if use == _SAMPLE else tl.exp((value - own) / temperature)
        count += (value > own).to(tl.int32)
        above += tl.where(value > own, weight, 0.0)
        total, peak = total + weight, tl.maximum(peak, weight)
    ratio = tl.max(peak) / own if use == _SAMPLE else tl.max(peak)
    return tl.sum(count), tl.sum(above) / tl.sum(total), ratio


@triton.jit
def _first_best(best, columns, size):
    """Among equals the first, as an argmax gives."""
    return tl.min(tl.where(best == tl.max(best), columns, size - 1))


@triton.jit
def _gumbel(state, tokens):
    bits = fmix32(_mix(state, tokens) ^ 16)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Small values win, and 1 - uniform would round them away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform)))


@triton.jit
def _mix(state, word):
    return murmur3_mix(state, word.to(tl.uint32)).to(tl.uint32)
