"""An SGLang platform for CPUs. SGLang's own CPU engine needs kernels built for it."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch import Tensor

from spectre_runtime.engine.cpu.process import pin_scheduler
from spectre_runtime.engine.cpu.threads import spin_less_under_contention
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.arguments import ALGORITHM, CPU_ATTENTION
from spectre_runtime.engine.startup.hook_registry import install_hooks
from spectre_runtime.worker_spec import HeadAlgorithm


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    _has_loaded = False

    def get_default_attention_backend(self) -> str:
        return CPU_ATTENTION

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in (ALGORITHM, *get_args(HeadAlgorithm))

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def post_load_model(self, model: Any) -> None:
        # SGLang's layers ask for the platform as they are imported.
        from spectre_runtime.engine.cpu.weights import optimize

        if self._has_loaded:  # a head, which is packed once it has the target's vocabulary layers
            return
        self._has_loaded = True
        install_hooks(hooks_for(model))
        optimize(model)
        pin_scheduler()
        spin_less_under_contention()


def hooks_for(model: Any) -> Hooks:
    """Those that only some models need. Their modules take long to import."""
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
