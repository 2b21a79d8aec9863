"""A short way through Llama and Qwen layers.

SGLang's layers provide for many kinds of parallelism and fusion. On a processor, with no graphs to
replay, that Python costs a small model more than its matrix work does.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel
from torch.linalg import vector_norm
from torch.nn.functional import silu

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.engine.cpu.packing import PackedMethod

_ARCHITECTURES = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
_PLAIN_ROTATIONS = {"RotaryEmbedding", "Llama3RotaryEmbedding"}


def _norm(module: Any) -> Any:
    """RMS norm in four calls. torch's own makes seven on a processor."""
    root = len(module.weight) ** 0.5
    weight, floor = module.weight.data * root, torch.tensor(module.variance_epsilon**0.5 * root)
    return lambda x: (x * weight).div_(vector_norm(x, dim=-1, keepdim=True).hypot_(floor))


def _linear(module: Any) -> Any:
    multiply, bias = module.quant_method.multiply, module.bias
    return multiply if bias is None else lambda x: multiply(x).add_(bias)


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._radix = attention.attn
        self._size = attention.head_dim
        self._heads = [attention.num_heads, attention.num_kv_heads]
        self._qk_norms = [
            _norm(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self._before, self._between = (
            _norm(layer.input_layernorm),
            _norm(layer.post_attention_layernorm),
        )
        self._qkv, self._out = _linear(attention.qkv_proj), _linear(attention.o_proj)
        self._gate_up, self._down = _linear(mlp.gate_up_proj), _linear(mlp.down_proj)

    def __call__(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, backend: CpuAttention
    ) -> torch.Tensor:
        qkv = self._qkv(self._before(hidden)).view(hidden.shape[0], -1, self._size)
        qk, v = qkv.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._qk_norms:
            parts = zip(self._qk_norms, qk.split_with_sizes(self._heads, 1), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 1)
        rotated = qk.roll(self._size // 2, 2).mul_(sin).addcmul_(qk, cos)
        q, k = rotated.split_with_sizes(self._heads, 1)
        hidden = self._out(backend.attend(q, k, v, self._radix)).add_(hidden)
        gate, up = self._gate_up(self._between(hidden)).chunk(2, 1)
        return self._down(silu(gate).mul_(up)).add_(hidden)


def shorten_forward(model: Any) -> None:
    if not _is_supported(model):
        return
    body = model.model
    stock_forward = body.forward
    layers, final_norm = [_Layer(layer) for layer in body.layers], _norm(body.norm)
    rotation = body.layers[0].self_attn.rotary_emb

    def forward(
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        batch: Any,
        embeds: Any = None,
        **more: Any,
    ) -> torch.Tensor:
        backend = get_attn_backend()
        if embeds is not None or not isinstance(backend, CpuAttention):
            return stock_forward(input_ids, positions, batch, embeds, **more)
        hidden = body.embed_tokens.weight.index_select(0, input_ids)
        cos, sin = rotation.cos_sin_cache.index_select(0, positions)[:, None].chunk(2, 2)
        cos, sin = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        for layer in layers:
            hidden = layer(hidden, cos, sin, backend)
        return final_norm(hidden)

    body.forward = forward


def _is_supported(model: Any) -> bool:
    if type(model).__name__ not in _ARCHITECTURES or get_parallel().tp_size > 1:
        return False
    attention = model.model.layers[0].self_attn
    rotation = attention.rotary_emb
    return (
        isinstance(attention.qkv_proj.quant_method, PackedMethod)
        and model.model.norm.weight.dtype == torch.float32
        and type(rotation).__name__ in _PLAIN_ROTATIONS
        and rotation.is_neox_style
        and rotation.rotary_dim == attention.head_dim
    )
