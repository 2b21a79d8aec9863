"""Graphs of one draft step that need no host work between one step and the next.

A step reads its inputs from a table on the device, plans its own attention, chooses the next tokens
and writes them back to that table. Replaying it again is the next step. So one graph for each batch
size serves bursts of every length.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, attn_backend_wrapper
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

from spectre_runtime.engine.drafter.kv import DraftKvCache
from spectre_runtime.engine.noise.host import TOP_K, HostNoise, likeliest_tokens
from spectre_runtime.engine.passes import graphs
from spectre_runtime.engine.passes.graphs import new_backend

MAX_BURST_STEPS = 16

# The columns of `inputs`. A row with no steps left is padding.
ROW, POSITION, TOKEN, STEPS_LEFT, STEPS_DONE = range(COLUMNS := 5)
_ADVANCE = (0, 1, 0, -1, 1)


class StepGraphs:
    def __init__(
        self, runner: ModelRunner, cache: DraftKvCache, noise: HostNoise | None, max_rows: int
    ) -> None:
        self._noise = noise
        self._cache, self.is_sequential = cache, cache.is_sequential
        self.device = device = runner.device
        self.inputs = torch.zeros(max_rows, COLUMNS, dtype=torch.int64, device=device)
        # Ids, then probabilities, so that one copy fetches both.
        self.outputs = torch.zeros(max_rows, MAX_BURST_STEPS, 2 * TOP_K, device=device)
        self._table = runner.req_to_token_pool.req_to_token
        self._has_mrope = runner.model_config.model_is_mrope
        self._advance = torch.tensor(_ADVANCE, device=device)
        self._graphs = self._capture(runner, max_rows)
        self.sizes: list[int] = self._graphs.capture_bs
        self._keys = {size: self._graphs._make_graph_key(size) for size in self.sizes}

    def size_for(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)]

    def replay(self, size: int, steps: int = 1) -> None:
        for _ in range(steps):
            self._graphs.backend.replay(self._keys[size], None)

    def _capture(self, runner: ModelRunner, max_rows: int) -> DecodeCudaGraphRunner:
        # FlashInfer plans every step on the host. Triton reads the same KV, and does not.
        plans_on_host = runner.attn_backend.needs_cpu_seq_lens
        if plans_on_host or runner.decode_attention_backend_str == "triton":
            backend = _triton_decode_backend(runner)
        else:
            backend = new_backend(runner)
        runner.kv_index_translator.bind_and_verify_backends([backend])
        runner.capture_head_hooks.append(self._before_model)
        runner.capture_tail_hooks.append(self._after_model)
        try:
            return graphs.capture(runner, backend, coarse_up_to=max_rows)
        finally:
            runner.capture_head_hooks.pop()
            runner.capture_tail_hooks.pop()

    def _before_model(self, graph_runner: DecodeCudaGraphRunner, batch: ForwardBatch) -> None:
        inputs = self.inputs[: batch.batch_size]
        live = inputs * (inputs[:, STEPS_LEFT, None] > 0)  # SGLang keeps row 0 for padding
        rows, positions = live[:, ROW], live[:, POSITION]
        batch.req_pool_indices.copy_(rows)
        batch.positions.copy_(positions)
        if self._has_mrope:  # for text, its three axes all hold the position
            batch.mrope_positions.copy_(positions)
        batch.input_ids.copy_(live[:, TOKEN])
        batch.seq_lens.copy_(positions + 1)
        batch.out_cache_loc.copy_(self._table[rows, positions])
        # Recurrent layers would take every row for padding, and save states for the prefix cache.
        batch.num_padding, batch.mamba_track_mask = 0, None
        with _waits_refused(self.device):
            self._cache.before_step(rows, positions)
            graph_runner.attn_backend.init_forward_metadata_out_graph(batch)

    def _after_model(
        self,
        graph_runner: DecodeCudaGraphRunner,
        output: LogitsProcessorOutput,
        batch: ForwardBatch,
        tokens: int,
    ) -> None:
        inputs, logits = self.inputs[:tokens], output.next_token_logits
        if self._noise:  # also for greedy rows, where it reads the logits only once
            chosen = self._noise.top_tokens(logits, batch.req_pool_indices, batch.positions)
        else:
            chosen = likeliest_tokens(logits)
        step = inputs[:1, STEPS_DONE] % MAX_BURST_STEPS  # warm-ups count past the end
        self.outputs[:tokens].index_copy_(1, step, chosen[:, None])
        inputs += self._advance
        inputs[:, TOKEN] = chosen[:, 0]


@contextmanager
def _waits_refused(device: str) -> Iterator[None]:
    """Fails in the warm-up already. A failure during capture can leave CUDA unusable."""
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _triton_decode_backend(runner: ModelRunner) -> AttentionBackend:
    backend = ATTENTION_BACKENDS["triton"](runner)
    graphs.widen_triton_window(backend)
    return attn_backend_wrapper(runner, backend)  # adds any recurrent layers
