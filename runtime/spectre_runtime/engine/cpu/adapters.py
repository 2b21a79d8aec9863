"""LoRA adapters on a CPU, through SGLang's torch backend."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch.overrides import TorchFunctionMode

from spectre_runtime.engine.seams import Hooks, Seam


class _Unpinned(TorchFunctionMode):
    """SGLang's LoRA code asks for pinned memory on any device, and that needs a CUDA driver."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def unpinned(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Unpinned():
        return original(*args, **kwargs)


def _segment_lengths(
    original: Callable[..., torch.Tensor], batch: ForwardBatch, device: object = None
) -> torch.Tensor:
    """On a CPU each request has its own width."""
    if batch.forward_mode.is_target_verify() and batch.spec_info.widths:
        return torch.tensor(batch.spec_info.widths, dtype=torch.int32)
    return original(batch, device)


HOOKS: Hooks = {
    Seam.LORA_WRAP_LAYERS: unpinned,
    Seam.LORA_TORCH_PREPARE_BATCH: unpinned,
    Seam.LORA_SEGMENT_LENGTHS: _segment_lengths,
}
