"""Refuses an adapter that was made for another model. SGLang finds out at its first request."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from sglang.srt.lora.utils import get_hidden_dim, get_target_module_name
from torch.utils._pytree import tree_map_only

from spectre_runtime.engine.sglang_api.seams import Hooks, Seam
from spectre_runtime.engine.startup.fatal import fatal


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
    Seam.LORA_READ_WEIGHTS: _check_new_adapter,
    Seam.LORA_READ_TENSORS: _check_new_adapter,
    Seam.LORA_BUILD_POOL: _check_first_adapters,
}
