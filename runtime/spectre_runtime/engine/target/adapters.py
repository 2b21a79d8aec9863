"""LoRA adapters on the target. SGLang applies them; these hooks allow for rounds of any width."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.utils import get_hidden_dim, get_target_module_name
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch.utils._pytree import tree_map_only

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.fatal import fatal

# What the chunked and Triton backends make for one set of graphs.
_GRAPH_BUFFERS = {
    "cuda_graph_batch_info",
    "cuda_graph_sgemm_batch_info",
    "decode_cuda_graph_batch_info",
}


class _GraphRouting(NamedTuple):
    """The buffers from which one width's graphs read each token's adapter."""

    max_batch_size: int
    buffers: dict[str, object]


# SGLang keeps only those of the graphs that it captured last. A process has one manager.
_routing_by_width: dict[int, _GraphRouting] = {}


def _remember_routing(
    original: Callable[..., None],
    manager: LoRAManager,
    max_bs_in_cuda_graph: int,
    num_tokens_per_req: int,
) -> None:
    original(manager, max_bs_in_cuda_graph, num_tokens_per_req)
    buffers = {k: v for k, v in vars(manager.lora_backend).items() if k in _GRAPH_BUFFERS}
    _routing_by_width[num_tokens_per_req] = _GraphRouting(max_bs_in_cuda_graph, buffers)


def _prepare(original: Callable[..., None], manager: LoRAManager, batch: ForwardBatch) -> None:
    if not batch.lora_ids:  # a private batch, which has no requests
        # Under an adapter, the start-up check would see graphs that route tokens wrongly.
        adapter = next(iter(manager.lora_refs), None)
        manager.fetch_new_loras({adapter})
        batch.lora_ids = [adapter] * batch.batch_size
    mode = batch.forward_mode
    width = batch.spec_info.draft_token_num if mode.is_target_verify() else int(mode.is_decode())
    if routing := _routing_by_width.get(width):
        manager.max_bs_in_decode_cuda_graph = routing.max_batch_size
        vars(manager.lora_backend).update(routing.buffers)
    original(manager, batch)


def _keep_expert_buffers(*_: Any) -> bool:
    """SGLang would replace them with smaller ones, while a wider width's graphs still use them."""
    return False


def _allow_adapters(*_: Any) -> None:
    """SGLang lists its own algorithms that may use adapters, and refuses any other."""


def _rehearse_loading(manager: Any, lora_id: str) -> None:
    """Raises what loading the adapter would, and evicts none that a running pass still reads."""
    pool = copy.copy(manager.memory_pool)
    buffers = {name: value for name, value in vars(pool).items() if name.endswith("_buffer")}
    vars(pool).update(tree_map_only(torch.Tensor, lambda each: each.to("meta"), buffers))
    pool.pin_memory_available = False
    modules = manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
    pool.load_lora_weight_to_buffer(lora_id, 0, manager.loras[lora_id], *modules)


def _misshapen_weight(manager: Any, lora_id: str) -> str | None:
    """Each rank sees only the part that SGLang cuts out for it, which another model's may fill."""
    for number, layer in enumerate(manager.loras[lora_id].layers):
        for name, weight in layer.weights.items():
            with suppress(ValueError, NotImplementedError):  # not a module that it serves
                module = get_target_module_name(name, manager.target_modules)
                config, model = manager.memory_pool.base_hf_config, manager.base_model
                inputs, outputs = get_hidden_dim(module, config, model, number)
                size, due = (
                    (weight.shape[-1], inputs) if "lora_A" in name else (len(weight), outputs)
                )
                if size != due and "expert" not in name:
                    return name
    return None


def _misfit(manager: Any, ref: Any) -> str | None:
    """SGLang would find out only at its first request that an adapter is another model's."""
    try:
        _rehearse_loading(manager, ref.lora_id)
        if name := _misshapen_weight(manager, ref.lora_id):
            raise ValueError(f"{name} has another shape")
    except (AssertionError, RuntimeError, ValueError, LookupError) as error:
        cause = str(error).rstrip(".")
        return f"adapter {ref.lora_name} does not fit this model ({cause}). Use one made for it."
    return None


def _check_new_adapter(original: Callable[..., None], manager: Any, ref: Any, *args: Any) -> None:
    """SGLang turns the error into a failed load."""
    original(manager, ref, *args)
    if hasattr(manager, "memory_pool") and (reason := _misfit(manager, ref)):
        del manager.loras[ref.lora_id], manager.configs[ref.lora_id]
        raise ValueError(f"The {reason}")


def _check_first_adapters(original: Callable[..., None], manager: Any) -> None:
    original(manager)
    for ref in manager.lora_refs.values():
        if reason := _misfit(manager, ref):
            fatal(f"in --lora-paths, the {reason}")


HOOKS: Hooks = {
    Seam.LORA_SPECULATION_CHECK: _allow_adapters,
    Seam.LORA_GRAPH_BUFFERS: _remember_routing,
    Seam.LORA_SHRINK_EXPERT_BUFFERS: _keep_expert_buffers,
    Seam.LORA_PREPARE_BATCH: _prepare,
    Seam.LORA_READ_WEIGHTS: _check_new_adapter,
    Seam.LORA_READ_TENSORS: _check_new_adapter,
    Seam.LORA_BUILD_POOL: _check_first_adapters,
}
