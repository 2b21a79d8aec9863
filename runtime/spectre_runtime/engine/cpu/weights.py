"""Makes a loaded model fast on a CPU, and undoes that while SGLang reads or replaces weights."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from spectre_runtime.engine.cpu.decoder import install_fast_forward, restore_forward
from spectre_runtime.engine.cpu.int8 import int8_copy
from spectre_runtime.engine.cpu.packing import pack_model, unpack_model
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.worker_spec import DrafterSpec, current_spec


def optimize(model: Any) -> None:
    spec = current_spec()
    if isinstance(spec, DrafterSpec) and spec.int8_drafts:
        # Many small steps while another model loads: threads would mostly wait for a core.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            model.spectre_int8 = int8_copy(model)
        finally:
            torch.set_num_threads(threads)
    pack_model(model)
    install_fast_forward(model)


def _with_stock_weights(
    original: Callable[..., Any], updates: SchedulerWeightUpdaterManager, request: object
) -> Any:
    """Between `begin_weight_update` and its end they stay stock, and serve more slowly."""
    models = [runner.model for _, runner in updates._select_runners()]
    for model in models:
        restore_forward(model)
        unpack_model(model)
    try:
        return original(updates, request)
    finally:
        for model in models if updates._session is None else ():
            optimize(model)


HOOKS: Hooks = dict.fromkeys(
    (
        Seam.UPDATE_WEIGHTS_FROM_DISK,
        Seam.UPDATE_WEIGHTS_FROM_IPC,
        Seam.BEGIN_WEIGHT_UPDATE,
        Seam.END_WEIGHT_UPDATE,
        Seam.GET_WEIGHTS_BY_NAME,
        Seam.CHECK_WEIGHTS,
        Seam.SAVE_REMOTE_MODEL,
        Seam.SAVE_SHARDED_MODEL,
    ),
    _with_stock_weights,
)
