"""The target's linear attention and Mamba layers.

A verification pass keeps their state after each position aside. Once the run is known, the state at
its end becomes the request's. A decode pass updates the request's state in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify

from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.target.width_backends import WidthBackends


class RecurrentStates:
    def __init__(self, worker: TpModelWorker, backends: WidthBackends) -> None:
        self._worker, self._backends = worker, backends
        runner = worker.model_runner
        cells = runner.req_to_token_pool.size * backends.widths[-1]
        self._cells = torch.arange(cells, dtype=torch.int32, device=runner.device)

    def commit(self, batch: ScheduleBatch, run_lengths: torch.Tensor, width: int) -> None:
        if self._backends.decodes(width):
            return
        chains = self._cells[: len(run_lengths) * width].view(-1, width)
        with self._backends.use(width):  # only the pass's own backend knows the batch's slots
            commit_mamba_states_after_verify(self._worker, batch, run_lengths, chains, width)

    def shorten_run(self, row: int, run_length: int, width: int) -> None:
        """Commits one row of the last pass anew. No other pass may have begun."""
        runner = self._worker.model_runner
        positions = to_device([-1] * row + [run_length - 1], runner.device, torch.int32)
        with self._backends.use(width):
            runner.attn_backend.update_mamba_state_after_mtp_verify(
                positions, None, None, runner.model
            )


def _cache_the_state_at_the_stop(
    original: Callable[..., bool], processor: Any, req: Req, result: GenerationBatchResult, row: int
) -> bool:
    """With no checkpoints, and so no overlap, the prefix cache takes a request's own state.

    SGLang caches nothing if that has gone past the stop, yet the scratch still has the right one.
    """
    states, accepted = processor.draft_worker.states, result.num_correct_drafts_per_req_cpu
    has_checkpoints = req.kv.mamba_ping_pong_track_buffer is not None
    if not (states and accepted and processor.tree_cache.supports_mamba()) or has_checkpoints:
        return original(processor, req, result, row)
    retained = result.grammar_retained_tokens and result.grammar_retained_tokens[row]
    start = req.kv.kv_committed_len - (len(retained) if retained else accepted[row] + 1)
    end = len(req.origin_input_ids) + len(req.output_ids_through_stop) - 1
    if not start < end <= start + accepted[row]:
        return original(processor, req, result, row)
    states.shorten_run(row, end - start, result.speculative_num_draft_tokens)
    req.kv.kv_committed_len = end
    return req.owned_kv_len() == end


HOOKS: Hooks = {Seam.CAN_CACHE_FINAL_STATE: _cache_the_state_at_the_stop}
