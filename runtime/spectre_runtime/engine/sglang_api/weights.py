"""The state of SGLang's weight updates, and the checkpoints that they read."""

import torch
from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader

from spectre_runtime.engine.sglang_api.scheduler_types import WeightUpdateManager


def is_updating_weights(manager: WeightUpdateManager) -> bool:
    """True between `begin_weight_update` and `end_weight_update`."""
    return manager._session is not None


def checkpoint_shapes(path: str, revision: str | None) -> dict[str, tuple[int, ...]]:
    """Of the tensors in the files that SGLang would load. No tensor is read."""
    loader = DefaultModelLoader(LoadConfig())
    _, files, are_safetensors = loader._prepare_weights(path, revision, fall_back_to_pt=True)
    shapes: dict[str, tuple[int, ...]] = {}
    for file in files:
        if are_safetensors:
            with safe_open(file, "pt") as stored:
                shapes |= {n: tuple(stored.get_slice(n).get_shape()) for n in stored.offset_keys()}
        else:
            tensors = torch.load(file, map_location="meta", weights_only=True)
            shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return shapes
