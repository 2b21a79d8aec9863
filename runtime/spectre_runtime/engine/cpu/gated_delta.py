"""Gated delta layers (Qwen3-Next, Qwen3.5) on a CPU, in place of SGLang's Triton kernels.

A layer convolves its inputs over the last few tokens. Each head then decays its state, a matrix
from keys to values, corrects it toward the token's value, and reads it with the token's query.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor
from torch.nn.functional import conv1d, rms_norm, silu, softplus

from spectre_runtime.engine.seams import Hooks, Seam

_NORM_FLOOR = 1e-6
_CHUNK = 64  # tokens of a prefill that are solved for at once


class _Inputs(NamedTuple):
    """Each is [sequences, tokens, value heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor


def _inputs(layer: RadixLinearAttention, history: Tensor, a: Tensor, b: Tensor) -> _Inputs:
    """`history` is [sequences, channels, tokens], and starts with the convolution's state."""
    weights = layer.conv_weights[:, None]
    mixed = silu(conv1d(history, weights, layer.bias, groups=len(weights))).transpose(1, 2).float()
    q, k, v = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], 2)
    sharing = layer.num_v_heads // layer.num_k_heads

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(2, (layer.num_k_heads, -1))
        return (x * (x.square().sum(3, keepdim=True) + _NORM_FLOOR).rsqrt()).repeat_interleave(
            sharing, 2
        )

    heads = (*mixed.shape[:2], layer.num_v_heads)
    log_decay = -layer.A_log.exp() * softplus(a.reshape(heads).float() + layer.dt_bias)
    return _Inputs(unit(q), unit(k), v.reshape(*heads, -1), log_decay, b.reshape(heads).sigmoid())


def _step(state: Tensor, inputs: _Inputs, position: int) -> Tensor:
    """Advances `state`, which is [sequences, heads, value size, key size], by one token."""
    q, k, v, log_decay, beta = (part[:, position] for part in inputs)
    state *= log_decay.exp()[..., None, None]
    correction = (v[..., None] - state @ k[..., None]) * beta[..., None, None]
    state.addcmul_(correction, k[:, :, None])
    return (state @ q[..., None])[..., 0] * q.shape[2] ** -0.5


def _chunk(state: Tensor, inputs: _Inputs) -> Tensor:
    """The same for all the tokens of `inputs`. Their corrections solve one triangular system."""
    q, k, v, log_decay, beta = (part.transpose(1, 2) for part in inputs)
    elapsed, beta = log_decay.cumsum(2)[..., None], beta[..., None]
    since_start, between = elapsed.exp(), (elapsed - elapsed.mT).tril().exp().tril()
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - since_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    output = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    state.mul_(since_start[:, :, -1:]).add_((corrections.mT * between[:, :, -1:]) @ k)
    return output.transpose(1, 2) * q.shape[3] ** -0.5


class _LayerPass:
    """One layer's part of a forward pass. It takes the arguments of SGLang's own backend."""

    def __init__(
        self,
        backend: GDNAttnBackend,
        layer: RadixLinearAttention,
        forward_batch: ForwardBatch,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        **_: Any,
    ) -> None:
        self.layer, self.batch, self.qkv, self.a, self.b = layer, forward_batch, mixed_qkv, a, b
        self.states = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
        self.slots = backend.forward_metadata.mamba_cache_indices.long()
        self.conv, self.temporal = self.states.conv[0], self.states.temporal

    def decode(self) -> Tensor:
        history = torch.cat([self.conv[self.slots], self.qkv[:, :, None]], 2)
        state = self.temporal[self.slots].float()
        output = _step(state, _inputs(self.layer, history, self.a, self.b), 0)
        self._store(self.slots, history[:, :, 1:], state)
        if (tracked := self.batch.mamba_track_mask) is not None:  # for the prefix cache
            checkpoints = self.batch.mamba_track_indices[tracked]
            self._store(checkpoints, history[tracked, :, 1:], state[tracked])
        return output[None]

    def verify(self) -> Tensor:
        count, width, kept = (
            len(self.slots),
            self.batch.spec_info.draft_token_num,
            self.conv.shape[2],
        )
        history = torch.cat([self.conv[self.slots], self.qkv.reshape(count, width, -1).mT], 2)
        inputs = _inputs(self.layer, history, self.a, self.b)
        state, outputs = self.temporal[self.slots].float(), []
        for position in range(width):
            outputs.append(_step(state, inputs, position))
            self.states.intermediate_ssm[:count, position] = state
            window = history[:, :, position + 1 : position + 1 + kept]
            self.states.intermediate_conv_window[0][:count, position] = window
        return torch.stack(outputs, 1).flatten(0, 1)[None]

    def prefill(self) -> Tensor:
        """A sequence of which the prefix cache wants a checkpoint goes in two parts."""
        batch, kept, outputs = self.batch, self.conv.shape[2], []
        tracked, aligned = batch.mamba_track_mask, batch.mamba_track_aligned_lens()
        for row, (first, last) in enumerate(pairwise([0, *accumulate(batch.extend_seq_lens_cpu)])):
            slot = self.slots[row : row + 1]
            parts = [(first, last, slot)]
            if aligned is not None and tracked is not None and tracked[row]:
                edge = first + int(aligned[row])
                parts = [(first, edge, batch.mamba_track_indices[row, None]), (edge, last, slot)]
            history, state = self.conv[slot], self.temporal[slot].float()
            for start, end, destination in parts:
                for at in range(start, end, _CHUNK):
                    span = slice(at, min(at + _CHUNK, end))
                    history = torch.cat([history[:, :, -kept:], self.qkv[None, span].mT], 2)
                    inputs = _inputs(self.layer, history, self.a[span], self.b[span])
                    outputs.append(_chunk(state, inputs))
                self._store(destination, history[:, :, -kept:], state)
        return torch.cat(outputs, 1)

    def _store(self, slots: Tensor, conv: Tensor, temporal: Tensor) -> None:
        self.conv[slots] = conv.to(self.conv.dtype)
        self.temporal[slots] = temporal.to(self.temporal.dtype)


def _decode(_: Callable[..., Any], backend: GDNAttnBackend, **inputs: Any) -> Tensor:
    layer = _LayerPass(backend, **inputs)
    return layer.decode().to(layer.qkv.dtype)


def _extend(_: Callable[..., Any], backend: GDNAttnBackend, **inputs: Any) -> Tensor:
    layer = _LayerPass(backend, **inputs)
    output = layer.verify() if layer.batch.forward_mode.is_target_verify() else layer.prefill()
    return output.to(layer.qkv.dtype)


def _commit(
    _: Callable[..., None],
    states: MambaPool.SpeculativeState,
    slots: Tensor,
    positions: Tensor,
    checkpoint_slots: Tensor | None,
    checkpoint_positions: Tensor | None,
    **__: Any,
) -> None:
    """Every layer's state at each sequence's position. A position of -1 keeps the old state."""
    pools = [
        (states.temporal, states.intermediate_ssm),
        *zip(states.conv, states.intermediate_conv_window, strict=True),
    ]
    for into, at in ((slots, positions), (checkpoint_slots, checkpoint_positions)):
        if into is not None and at is not None:
            into = into[: len(at)].long() * (at >= 0)  # slot 0 is for padding
            for pool, intermediate in pools:
                pool[:, into] = intermediate[:, torch.arange(len(at)), at.long()]


def _split_by_kind(
    _: Callable[..., Any], qkvz: Tensor, ba: Tensor, k_heads: int, v_heads: int, *sizes: int
) -> tuple[Tensor, ...]:
    """Qwen3.5's projections, as queries, keys and values together, then z, b and a."""
    z_size = v_heads * sizes[1]
    return qkvz[:, :-z_size], qkvz[:, -z_size:].unflatten(1, (v_heads, -1)), *ba.chunk(2, 1)


def _split_by_head(
    _: Callable[..., Any], qkvz: Tensor, ba: Tensor, k_heads: int, v_heads: int, *sizes: int
) -> tuple[Tensor, ...]:
    """The same for Qwen3-Next, which interleaves them by key head."""
    k_size, v_size = sizes[0], sizes[1] * v_heads // k_heads
    parts = qkvz.unflatten(1, (k_heads, -1)).split([k_size, k_size, v_size, v_size], 2)
    q, k, v, z = (part.flatten(1) for part in parts)
    b, a = (part.flatten(1) for part in ba.unflatten(1, (k_heads, -1)).chunk(2, 2))
    return torch.cat([q, k, v], 1), z.unflatten(1, (v_heads, -1)), b, a


def _gated_norm(_: Callable[..., Any], norm: Any, x: Tensor, z: Tensor) -> Tensor:
    gate = z.sigmoid() if norm.activation == "sigmoid" else silu(z)
    return rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps) * gate


def _gate_output(_: Callable[..., Any], attended: Tensor, gate: Tensor, **__: Any) -> Tensor:
    return attended * gate.reshape(attended.shape).sigmoid()


HOOKS: Hooks = {
    Seam.GATED_DELTA_DECODE: _decode,
    Seam.GATED_DELTA_EXTEND: _extend,
    Seam.COMMIT_STATES: _commit,
    Seam.QWEN3_5_SPLIT: _split_by_kind,
    Seam.QWEN3_5_NORM: _gated_norm,
    Seam.QWEN3_5_OUTPUT_GATE: _gate_output,
    Seam.QWEN3_NEXT_SPLIT: _split_by_head,
    Seam.QWEN3_NEXT_NORM: _gated_norm,
}
