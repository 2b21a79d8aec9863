"""A forward pass through Llama and Qwen layers with little Python.

SGLang's layers provide for many kinds of parallelism and fusion. On a CPU, with no graphs to
replay, that Python costs a small model more than its matrix work does.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_lora, get_parallel
from torch.linalg import vector_norm
from torch.nn.functional import silu

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.engine.cpu.kernels import Linear
from spectre_runtime.engine.cpu.packing import PackedMethod

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, RadixAttention], torch.Tensor]
Multiplier = Callable[[LinearBase], Linear]  # a layer's product, without its bias

_ARCHITECTURES = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
_PLAIN_ROTATIONS = {"RotaryEmbedding", "Llama3RotaryEmbedding"}


def _norm(module: RMSNorm) -> Linear:
    """RMS norm in four calls. torch's own makes seven on a CPU."""
    root = len(module.weight) ** 0.5
    weight, floor = module.weight.data * root, torch.tensor(module.variance_epsilon**0.5 * root)
    return lambda x: (x * weight).div_(vector_norm(x, dim=-1, keepdim=True).hypot_(floor))


class _Layer:
    def __init__(self, layer: Any, multiplier: Multiplier) -> None:
        def linear(module: LinearBase) -> Linear:
            multiply, bias = multiplier(module), module.bias
            return multiply if bias is None else lambda x: multiply(x).add_(bias)

        attention, mlp = layer.self_attn, layer.mlp
        self._radix = attention.attn
        self._head_dim = attention.head_dim
        self._heads = [attention.num_heads, attention.num_kv_heads]
        self._qk_norms = [
            _norm(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self._input_norm = _norm(layer.input_layernorm)
        self._mlp_norm = _norm(layer.post_attention_layernorm)
        self._qkv, self._out = linear(attention.qkv_proj), linear(attention.o_proj)
        self._gate_up, self._down = linear(mlp.gate_up_proj), linear(mlp.down_proj)

    def attention(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        """Up to the output projection. It stores the tokens' KV."""
        qkv = self._qkv(self._input_norm(hidden)).view(hidden.shape[0], -1, self._head_dim)
        qk, v = qkv.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._qk_norms:
            parts = zip(self._qk_norms, qk.split_with_sizes(self._heads, 1), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 1)
        rotated = qk.roll(self._head_dim // 2, 2).mul_(sin).addcmul_(qk, cos)
        q, k = rotated.split_with_sizes(self._heads, 1)
        return attend(q, k, v, self._radix)

    def feed_forward(self, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        hidden = self._out(attended).add_(hidden)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, 1)
        return self._down(silu(gate).mul_(up)).add_(hidden)


class Decoder:
    """From token ids to the hidden states that the head reads."""

    def __init__(self, model: Any, multiplier: Multiplier) -> None:
        body = model.model
        self._embeddings = body.embed_tokens.weight.data
        self._rotation = body.layers[0].self_attn.rotary_emb
        self._layers = [_Layer(layer, multiplier) for layer in body.layers]
        self._norm = _norm(body.norm)

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        wanted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Only the `wanted` rows, if given, pass the last layer's MLP and are returned."""
        hidden = self._embeddings.index_select(0, tokens)
        cos, sin = self._rotation.cos_sin_cache.index_select(0, positions)[:, None].chunk(2, 2)
        cos, sin = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        for layer in self._layers:
            attended = layer.attention(hidden, cos, sin, attend)
            if wanted is not None and layer is self._layers[-1]:
                hidden, attended = hidden[wanted], attended[wanted]
            hidden = layer.feed_forward(hidden, attended)
        return self._norm(hidden)


def install_fast_forward(model: Any) -> None:
    """Call once the model is packed."""
    if get_lora().enable_lora or not fits_decoder(model, PackedMethod):
        return
    stock_forward = model.model.forward
    decoder = Decoder(model, lambda module: module.quant_method.multiply)

    def forward(
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        batch: ForwardBatch,
        embeds: torch.Tensor | None = None,
        **more: Any,
    ) -> torch.Tensor:
        backend = get_attn_backend()
        reads_middle_layers = model.capture_aux_hidden_states  # EAGLE-3 does
        if embeds is not None or reads_middle_layers or not isinstance(backend, CpuAttention):
            return stock_forward(input_ids, positions, batch, embeds, **more)
        if not _needs_only_last_tokens(batch):
            return decoder(input_ids, positions, backend.attend)
        last = batch.extend_seq_lens.cumsum(0) - 1
        hidden = decoder(input_ids, positions, backend.attend, last)
        return hidden.new_zeros(len(input_ids), hidden.shape[1]).index_copy_(0, last, hidden)

    model.model.forward = forward


def restore_forward(model: Any) -> None:
    if type(model).__name__ in _ARCHITECTURES:
        vars(model.model).pop("forward", None)


def _needs_only_last_tokens(batch: ForwardBatch) -> bool:
    return (
        batch.forward_mode == ForwardMode.EXTEND
        and not (batch.return_logprob or batch.is_prefill_only)
        and not (batch.capture_hidden_mode and batch.capture_hidden_mode.need_capture())
    )


def fits_decoder(model: Any, linear_method: type) -> bool:
    if type(model).__name__ not in _ARCHITECTURES or get_parallel().tp_size > 1:
        return False
    attention = model.model.layers[0].self_attn
    rotation = attention.rotary_emb
    return (
        type(attention.qkv_proj.quant_method) is linear_method
        and model.model.norm.weight.dtype == torch.float32
        and type(rotation).__name__ in _PLAIN_ROTATIONS
        and rotation.is_neox_style
        and rotation.rotary_dim == attention.head_dim
    )
