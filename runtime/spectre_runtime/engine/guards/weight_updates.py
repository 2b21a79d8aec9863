"""Refuses a checkpoint that does not fit before any weight is written, and lets a flush follow."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import DefaultModelLoader

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.worker_spec import TargetSpec, current_spec

Shapes = dict[str, tuple[int, ...]]

_UNREAD = re.compile(r"(^|\.)mtp[._]|rotary_emb\.")  # a checkpoint may leave these out
_LAYER = re.compile(r"\blayers\.(\d+)\.")

_served: Shapes = {}  # as the server started, since that folder may be written over later

logger = logging.getLogger(__name__)


def misfit(served: Shapes, offered: Shapes) -> str | None:
    for name in sorted(served.keys() & offered.keys()):
        if served[name] != offered[name]:
            return f"its {name} has the shape {offered[name]}, not {served[name]}"
    missing, extra = served.keys() - offered.keys(), offered.keys() - served.keys()
    sizes = [sum(map(math.prod, shapes.values())) for shapes in (served, offered)]
    if sizes[0] == sizes[1] and _layers(served) == _layers(offered):
        return None  # the same weights, though a library may have renamed or fused them
    if missing:
        return f"it lacks {len(missing)} of the model's weights, such as {min(missing)}"
    return f"it has more layers, as in {max(extra)}" if _layers(offered) > _layers(served) else None


def _layers(shapes: Shapes) -> set[str]:
    return {layer for name in shapes for layer in _LAYER.findall(name)}


def _checkpoint_shapes(path: str, revision: str | None) -> Shapes:
    """Of the tensors in the files that SGLang would load. No tensor is read."""
    loader = DefaultModelLoader(LoadConfig())
    _, files, are_safetensors = loader._prepare_weights(path, revision, fall_back_to_pt=True)
    shapes: Shapes = {}
    for file in files:
        if are_safetensors:
            with safe_open(file, "pt") as stored:
                shapes |= {n: tuple(stored.get_slice(n).get_shape()) for n in stored.offset_keys()}
        else:
            tensors = torch.load(file, map_location="meta", weights_only=True)
            shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return shapes


def _needed_shapes(config: Any, path: str) -> Shapes:
    """Without the tensors that the model does not read."""
    text = config.hf_text_config
    first = getattr(text, "num_hidden_layers", 0)
    heads = range(first, first + (getattr(text, "num_nextn_predict_layers", 0) or 0))
    is_tied = getattr(config.hf_config, "tie_word_embeddings", False)
    return {
        name: shape
        for name, shape in _checkpoint_shapes(path, config.revision).items()
        if not _UNREAD.search(name)
        and not any(int(layer) in heads for layer in _LAYER.findall(name))
        and not (is_tied and name.endswith("lm_head.weight"))
    }


def _remember_shapes(original: Callable[..., None], runner: ModelRunner) -> None:
    original(runner)
    if runner.is_draft_worker:
        return
    try:
        _served.update(_needed_shapes(runner.model_config, runner.model_config.model_path))
    except Exception as error:  # such as with --load-format dummy
        logger.warning("Weight updates will not be checked against this model (%s)", error)


def _head_is_bundled() -> bool:
    spec = current_spec()
    return isinstance(spec, TargetSpec) and spec.head is not None and spec.head.is_bundled


def _update_if_it_fits(
    original: Callable[..., tuple[bool, str]],
    updater: WeightUpdater,
    path: str,
    *args: Any,
    **kwargs: Any,
) -> tuple[bool, str]:
    served = updater.model_config.model_path
    if updater.model_config.is_draft_model and not _head_is_bundled():
        return True, "Succeeded to update model weights."  # the checkpoint is the target's alone
    try:
        cause = misfit(_served, _needed_shapes(updater.model_config, path)) if _served else None
    except Exception as error:  # each format's reader has errors of its own
        cause = f"it cannot be read: {error}"
    if cause:
        return False, f"{path} does not fit this model: {cause}. The weights are unchanged."
    try:
        success, message = original(updater, path, *args, **kwargs)
    except Exception as error:  # SGLang rolls back by loading the new path again, which fails too
        restored, message = original(updater, served, "auto")
        if not restored:
            raise RuntimeError(message) from error
        return False, f"{path} failed to load ({error!r}). Loaded {served} again."
    if not success:
        updater.model_config.model_path = served
    return success, message


def _flush_after_the_last_reply(
    original: Callable[..., bool], scheduler: Scheduler, *args: Any, **kwargs: Any
) -> bool:
    """Under overlap, finished requests pass through one more round after their reply has gone.

    SGLang would refuse the flush meanwhile, and serve new weights from the old ones' cache.
    """
    batches = filter(None, (scheduler.running_batch, scheduler.last_batch))
    if all(req.finished() for batch in batches for req in batch.reqs):
        while scheduler.result_queue:
            scheduler.process_batch_result(*scheduler.result_queue.popleft())
        scheduler.running_batch.filter_batch()
        scheduler.running_batch.batch_is_full, scheduler.last_batch = False, None
    return original(scheduler, *args, **kwargs)


HOOKS: Hooks = {
    Seam.LOAD_MODEL: _remember_shapes,
    Seam.LOAD_WEIGHTS_FROM_DISK: _update_if_it_fits,
    Seam.FLUSH_CACHE: _flush_after_the_last_reply,
}
