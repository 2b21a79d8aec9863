"""SGLang's pool of LoRA weights."""

import copy
from contextlib import suppress
from typing import Any

import torch
from sglang.srt.lora import utils
from torch.utils._pytree import tree_map_only


def rehearse_loading(manager: Any, lora_id: str) -> None:
    """Raises what loading the adapter would, and evicts none that a running pass still reads."""
    pool = copy.copy(manager.memory_pool)
    buffers = {name: value for name, value in vars(pool).items() if name.endswith("_buffer")}
    vars(pool).update(tree_map_only(torch.Tensor, lambda each: each.to("meta"), buffers))
    pool.pin_memory_available = False
    modules = manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
    pool.load_lora_weight_to_buffer(lora_id, 0, manager.loras[lora_id], *modules)


def misshapen_weight(manager: Any, lora_id: str) -> str | None:
    """Each rank sees only the part that SGLang cuts out for it, which another model's may fill."""
    for number, layer in enumerate(manager.loras[lora_id].layers):
        for name, weight in layer.weights.items():
            with suppress(ValueError, NotImplementedError):  # not a module that it serves
                module = utils.get_target_module_name(name, manager.target_modules)
                config, model = manager.memory_pool.base_hf_config, manager.base_model
                inputs, outputs = utils.get_hidden_dim(module, config, model, number)
                size, due = (
                    (weight.shape[-1], inputs) if "lora_A" in name else (len(weight), outputs)
                )
                if size != due and "expert" not in name:
                    return name
    return None
