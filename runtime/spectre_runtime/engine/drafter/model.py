"""Draft steps as private batches on the drafter's own model runner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from spectre_runtime.engine import batches
from spectre_runtime.engine.arguments import (
    CPU_ATTENTION,
    CPU_DRAFT_CONTEXT_CHUNK,
    GPU_DRAFTER_CHUNK,
)
from spectre_runtime.engine.device import Stopwatch, to_device
from spectre_runtime.engine.drafter.kv import DraftKv
from spectre_runtime.protocol.model import Feed, Guess
from spectre_runtime.protocol.peer import CATCH_UP

_RANKS = 4  # the best token and its runners-up
_MOST_SEQUENCES = 256


class SglangDraftModel(DraftKv):
    def __init__(self, scheduler: Any, kv_share: float) -> None:
        super().__init__(scheduler, kv_share)
        self._scheduler = scheduler
        self._runner = scheduler.tp_worker.model_runner
        self.vocabulary = scheduler.model_config.vocab_size
        self.most_sequences = min(_MOST_SEQUENCES, self.row_cap)
        # Only a processor gains nothing from queueing steps before it reads their tokens.
        on_processor = get_exec().kernel.attention_backend == CPU_ATTENTION
        int8 = getattr(self._runner.model, "spectre_int8", None) if on_processor else None
        self._decode = (
            partial(int8.decode, self._runner.attn_backend)
            if int8
            else partial(batches.decode, self._runner)
        )
        self.longest_burst = 1 if on_processor else 4
        self.prefill_chunk = CPU_DRAFT_CONTEXT_CHUNK if on_processor else GPU_DRAFTER_CHUNK
        self.quick_prefill = 4 * self.prefill_chunk

    def run(self, feeds: Sequence[Feed], steps: int) -> tuple[list[list[Guess]], float]:
        self.write_table()
        rows = [feed.cache.row for feed in feeds]
        lengths = [feed.cache.length + len(feed.tokens) for feed in feeds]
        with self._forward_stream():
            stopwatch = Stopwatch(self._device)
            best = [self._read(feeds).softmax(-1).topk(_RANKS)]
            for step in range(1, steps):
                self._protect_host_plan()
                grown = [length + step for length in lengths]
                logits = self._decode(rows, grown, best[-1].indices[:, 0])
                best.append(logits.softmax(-1).topk(_RANKS))
            stopwatch.stop()
            tokens = torch.stack([top.indices for top in best], 1).tolist()
            chances = torch.stack([top.values for top in best], 1).nan_to_num().tolist()
        for feed, length in zip(feeds, lengths, strict=True):
            feed.cache.length = length + steps - 1
        guesses = [list(map(Guess, *pair)) for pair in zip(tokens, chances, strict=True)]
        return guesses, stopwatch.seconds()

    def _read(self, feeds: Sequence[Feed]) -> torch.Tensor:
        # The target's table may be longer than ours. Such an id stays in the protocol's books.
        tokens = [[t if t < self.vocabulary else 0 for t in feed.tokens] for feed in feeds]
        counts = [len(new) for new in tokens]
        if max(counts) > CATCH_UP or sum(counts) > self._rows.size:
            rows, cached = [f.cache.row for f in feeds], [f.cache.length for f in feeds]
            return batches.extend(self._runner, rows, cached, tokens)
        # A few tokens of one sequence go in as rows of a decode batch, which replays its graph.
        # Each layer stores the KV of all rows before any row attends.
        rows = [feed.cache.row for feed in feeds for _ in feed.tokens]
        lengths = [f.cache.length + i + 1 for f in feeds for i in range(len(f.tokens))]
        flat = to_device([token for new in tokens for token in new], self._device)
        logits = self._decode(rows, lengths, flat)
        if len(rows) == len(feeds):
            return logits
        return logits[to_device([end - 1 for end in accumulate(counts)], self._device)]

    def _protect_host_plan(self) -> None:
        """FlashInfer plans each step in one pinned buffer, which the last step may still need."""
        if self._device != "cpu" and self._runner.attn_backend.needs_cpu_seq_lens:
            torch.cuda.current_stream().synchronize()

    @contextmanager
    def _forward_stream(self) -> Iterator[None]:
        """Behind the scheduler's writes and any native pass. Reading the tokens ends the burst."""
        scheduler = self._scheduler
        if self._device == "cpu" or not scheduler.enable_overlap:
            yield
            return
        with scheduler.forward_stream_ctx:
            scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
            yield
        scheduler._apply_war_barrier()
