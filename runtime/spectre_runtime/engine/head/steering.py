"""Makes a head's drafts follow the sample. SGLang's worker takes each as its logits' argmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

from spectre_runtime.engine.noise.host import HostNoise


class Steering:
    def __init__(self, worker: EagleDraftWorker, noise: HostNoise) -> None:
        """Create it before any graph is captured, since draft steps are steered inside them."""
        self._worker, self._noise = worker, noise
        self._extended: LogitsProcessorOutput | None = None
        worker.draft_runner.forward = partial(self._forward, worker.draft_runner.forward)

    def watch_graphs(self) -> None:
        """Call for each set that the worker has captured."""
        if graphs := self._worker.cuda_graph_runner_for_draft_extend:
            graphs.execute = partial(self._replay_extend, graphs.execute)

    def redraw_first(
        self, batch: ScheduleBatch, drafted: EagleDraftInput, seq_lens: torch.Tensor
    ) -> None:
        """After an extend, whose output SGLang has cut to a row for each request."""
        output, self._extended = self._extended, None
        if output is not None and not batch.sampling_info.is_all_greedy:
            self._steer(output.next_token_logits, batch.req_pool_indices, seq_lens, 0)
            drafted.topk_index = output.next_token_logits.argmax(1, keepdim=True)

    def _forward(self, forward: Callable[..., Any], batch: ForwardBatch, **options: Any) -> Any:
        result = forward(batch, **options)
        output = result.logits_output
        if batch.forward_mode.is_decode():
            # A head takes each token one position before the target does.
            self._steer(output.next_token_logits, batch.req_pool_indices, batch.positions, 1)
        else:
            self._extended = output
        return result

    def _replay_extend(self, execute: Callable[..., Any], *args: Any) -> Any:
        self._extended = execute(*args)
        return self._extended

    def _steer(
        self, logits: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, ahead: int
    ) -> None:
        ids = self._worker.hot_token_id  # of a reduced vocabulary, whose logits may be padded
        known = logits[: len(rows), : None if ids is None else len(ids)]
        self._noise.steer(known, rows, positions, ahead, ids)
