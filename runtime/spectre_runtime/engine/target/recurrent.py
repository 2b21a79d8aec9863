"""The target's linear attention and Mamba layers.

A verification pass keeps their state after each position aside. Once the run is known, the state at
its end becomes the request's.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.target.width_backends import WidthBackends


class RecurrentStates:
    def __init__(self, worker: TpModelWorker, backends: WidthBackends) -> None:
        self._worker, self._backends = worker, backends
        runner = worker.model_runner
        cells = runner.req_to_token_pool.size * backends.widths[-1]
        self._cells = torch.arange(cells, dtype=torch.int32, device=runner.device)

    def commit(self, batch: ScheduleBatch, run_lengths: torch.Tensor, width: int) -> None:
        chains = self._cells[: len(run_lengths) * width].view(-1, width)
        with self._backends.use(width):  # only the pass's own backend knows the batch's slots
            commit_mamba_states_after_verify(self._worker, batch, run_lengths, chains, width)


def _stride_by_the_buffer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Mamba-2's kernel strides by the pass's width through a buffer made for the widest."""
    if (buffer := kwargs.get("intermediate_states_buffer")) is not None:
        kwargs["cache_steps"] = buffer.shape[1]
    return original(*args, **kwargs)


HOOKS: Hooks = {Seam.MAMBA2_STATE_UPDATE: _stride_by_the_buffer}
