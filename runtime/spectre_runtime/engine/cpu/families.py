"""Hooks that only some models need on a CPU. Their modules take long to import."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from spectre_runtime.engine.sglang_api.seams import Hooks, Seam


def hooks_for(model: Any) -> Hooks:
    layers = {type(module).__name__ for module in model.modules()}
    hooks: Hooks = {}
    if "RadixLinearAttention" in layers:
        from spectre_runtime.engine.cpu import gated_delta

        hooks |= gated_delta.HOOKS
    if "Qwen2MoeSparseMoeBlock" in layers:
        hooks[Seam.ADD_SHARED_EXPERT] = _add_shared_expert
    return hooks


def _add_shared_expert(
    _: Callable[..., Any], hidden: Tensor, gate: Tensor, shared: Tensor, routed: Tensor
) -> None:
    routed.addcmul_(shared, (hidden @ gate).sigmoid()[:, None])
