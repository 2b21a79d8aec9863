"""SGLang's attention backends."""

from typing import Any

from sglang.srt.layers import radix_attention
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend as BaseAttentionBackend

from spectre_runtime.engine.sglang_api.model_types import RadixAttention
from spectre_runtime.engine.sglang_api.runner_types import AttentionBackend, ModelRunner

__all__ = [
    "BaseAttentionBackend",
    "attention_layers",
    "new_backend",
    "new_triton_decode_backend",
    "register_backend",
]


def attention_layers(model: Any) -> list[RadixAttention]:
    """The language model's, in order."""
    layers = [each for each in model.modules() if isinstance(each, radix_attention.RadixAttention)]
    return sorted(layers, key=lambda layer: layer.layer_id)


def new_backend(runner: ModelRunner) -> AttentionBackend:
    """Of the kind that the runner uses, and sharing the scratch memory of the runner's own."""
    return runner._get_attention_backend(init_new_workspace=False)


def new_triton_decode_backend(runner: ModelRunner) -> AttentionBackend:
    backend = attention_registry.ATTENTION_BACKENDS["triton"](runner)
    if (window := runner.sliding_window_size or 0) > 0:
        # The size counts earlier tokens, but Triton's decoding counts the token itself among them.
        backend.sliding_window_size = window + 1
    return attention_registry.attn_backend_wrapper(runner, backend)  # adds any recurrent layers


def register_backend(name: str, backend: type) -> None:
    attention_registry.register_attention_backend(name)(backend)
