"""One KV pool for a drafter whose window layers have heads of another shape, as in Gemma 4.

SGLang allows for that only with a separate pool for windows, which a drafter does without.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from spectre_runtime.engine.seams import Hooks, Seam


def _build_pool(
    original: Callable[..., MHATokenToKVPool], builder: KVCacheConfigurator, **options: Any
) -> MHATokenToKVPool:
    pool, config = original(builder, **options), builder.model_config
    kinds = getattr(config.hf_text_config, "layer_types", None) or ()
    layers = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    shape = config.get_swa_num_kv_heads(1), config.swa_head_dim  # a drafter has one rank
    if layers and shape != (pool.head_num, pool.head_dim):
        for buffers in (pool.k_buffer, pool.v_buffer):
            for layer in layers:
                buffers[layer] = _reshaped(buffers[layer], *shape)
        _store_rows_of_any_size(pool)
    return pool


def _reshaped(buffer: torch.Tensor, heads: int, size: int) -> torch.Tensor:
    """In the same memory, where that is large enough."""
    slots = len(buffer)
    if slots * heads * size > buffer.numel():
        return buffer.new_zeros(slots, heads, size)
    return buffer.view(-1)[: slots * heads * size].view(slots, heads, size)


def _store_rows_of_any_size(pool: MHATokenToKVPool) -> None:
    store = pool._store_kv_layer
    row_sizes = [buffer[0].numel() for buffer in pool.k_buffer]

    def store_layer(layer: int, *args: Any) -> None:
        pool.row_dim = pool.v_row_dim = row_sizes[layer]
        store(layer, *args)

    pool._store_kv_layer = store_layer


HOOKS: Hooks = {Seam.BUILD_KV_POOL: _build_pool}
