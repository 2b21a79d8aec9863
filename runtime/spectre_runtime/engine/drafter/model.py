"""Draft steps as private batches on the drafter's own model runner."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_exec

from spectre_runtime.engine.drafter.burst import BurstRunner, ExpressBurst, as_guesses
from spectre_runtime.engine.drafter.burst_check import check_bursts
from spectre_runtime.engine.drafter.kv import DraftKvCache, KvSequence, forward_stream
from spectre_runtime.engine.drafter.recurrent import RecurrentDraftCache
from spectre_runtime.engine.drafter.step_graphs import MAX_BURST_STEPS, StepGraphs
from spectre_runtime.engine.noise.host import likeliest_tokens
from spectre_runtime.engine.noise.setup import new_noise
from spectre_runtime.engine.passes.device import Stopwatch, to_device
from spectre_runtime.engine.passes.graphs import has_graphs
from spectre_runtime.engine.passes.pools import state_table
from spectre_runtime.engine.startup.arguments import (
    CPU_ATTENTION,
    CPU_DRAFT_CONTEXT_CHUNK,
    GPU_DRAFTER_CHUNK,
)
from spectre_runtime.engine.startup.fast_paths import or_fall_back
from spectre_runtime.engine.startup.fatal import fatal
from spectre_runtime.link.protocol.model import Feed, Guess
from spectre_runtime.link.protocol.peer import CATCH_UP
from spectre_runtime.request import Sampling

_MAX_SEQUENCES = 256
# A graph reads a sequence's KV again for each of its new tokens. Up to this many tokens of KV in
# all, that is quicker than launching a prefill.
_MAX_REREAD_TOKENS = 1 << 17


class SglangDraftModel:
    def __init__(self, scheduler: Scheduler, kv_share: float, fast_paths: bool) -> None:
        self.cache = cache = _new_cache(scheduler, kv_share)
        self.promote = cache.promote
        self.truncate, self.close, self.reserve = cache.truncate, cache.close, cache.reserve
        self.kv_cap, self.max_guesses = cache.kv_cap, cache.max_guesses
        self._device = scheduler.device
        self._forward_stream = partial(forward_stream, scheduler)
        self._runner = scheduler.tp_worker.model_runner
        self.vocabulary = scheduler.model_config.vocab_size
        self.most_sequences = min(_MAX_SEQUENCES, cache.max_held_rows)
        # A GPU gains from queueing several steps before their tokens are fetched. A CPU does not.
        on_cpu = get_exec().kernel.attention_backend == CPU_ATTENTION
        self._may_use_int8 = on_cpu
        self.longest_burst = 1 if on_cpu else 4
        self.prefill_chunk = CPU_DRAFT_CONTEXT_CHUNK if on_cpu else GPU_DRAFTER_CHUNK
        self.quick_prefill = 4 * self.prefill_chunk
        self.fallbacks: list[str] = []
        self._noise = new_noise(self._runner, fast_paths, self.fallbacks)
        self._bursts: BurstRunner | None = None
        self._max_rows = scheduler.req_to_token_pool.size
        if has_graphs(self._runner):
            self._max_rows = self._runner.decode_cuda_graph_runner.max_bs
            if fast_paths:
                with or_fall_back(self.fallbacks, "draft steps are launched one by one"):
                    self._use_bursts()
            self.most_sequences = min(self.most_sequences, self._max_rows)

    def open(self, sampling: Sampling | None = None) -> KvSequence | None:
        sequence = self.cache.open()
        if sequence and self._noise:
            self._noise.assign(sequence.row, sampling)
        return sequence

    def fork(self, parent: KvSequence, length: int) -> KvSequence | None:
        branch = self.cache.fork(parent, length)
        if branch and self._noise:
            self._noise.assign(branch.row, self._noise.settings.get(parent.row))
        return branch

    def run(self, feeds: Sequence[Feed], steps: int) -> tuple[list[list[Guess]], float]:
        self.cache.write_table()
        rows = [feed.cache.row for feed in feeds]
        cached_lens = [feed.cache.length for feed in feeds]
        tokens = [feed.tokens for feed in feeds]
        if max(map(max, tokens)) >= self.vocabulary:
            # The target's vocabulary may be larger than ours. The protocol keeps the real id.
            tokens = [[t if t < self.vocabulary else 0 for t in new] for new in tokens]
        with self._forward_stream():
            if self._noise:
                self._noise.upload()
            if self._bursts:
                outcome = self._burst(self._bursts, rows, cached_lens, tokens, steps)
            else:
                outcome = self._step_by_step(rows, cached_lens, tokens, steps)
        for feed in feeds:
            feed.cache.length += len(feed.tokens) + steps - 1
        return outcome

    @property
    def has_bursts(self) -> bool:
        return self._bursts is not None

    def prepare_burst(
        self,
        caches: Sequence[KvSequence],
        committed: Sequence[int],
        unfed: Sequence[int],
        steps: int,
    ) -> ExpressBurst | None:
        bursts = self._bursts
        if not bursts or len(caches) > bursts.max_rows:
            return None
        # Growing now would interrupt the target's pass on a shared GPU, so each burst grows the
        # sequences for the next.
        if not all(self.cache.has_room(cache, cache.length + 1 + steps) for cache in caches):
            return None

        def grow() -> None:
            for cache in caches:
                self.reserve(cache, cache.length + 1 + steps)
            self.cache.write_table()

        return ExpressBurst(
            bursts, self._forward_stream, grow, self.vocabulary, caches, committed, unfed, steps
        )

    @torch.no_grad()
    def _use_bursts(self) -> None:
        bursts = BurstRunner(
            StepGraphs(self._runner, self.cache, self._noise, min(_MAX_SEQUENCES, self._max_rows))
        )
        with self._forward_stream():
            check_bursts(self._runner, self.cache, bursts)
        torch.get_device_module(self._device).synchronize()  # rounds use other streams
        self._bursts, self._max_rows, self.longest_burst = bursts, bursts.max_rows, MAX_BURST_STEPS
        self.cache.headroom = 1 + MAX_BURST_STEPS  # for an express round

    def _burst(
        self,
        bursts: BurstRunner,
        rows: list[int],
        cached_lens: list[int],
        tokens: list[list[int]],
        steps: int,
    ) -> tuple[list[list[Guess]], float]:
        if max(map(len, tokens)) <= CATCH_UP or _fits_graphs(bursts, cached_lens, tokens):
            return bursts.run(rows, cached_lens, tokens, steps)
        stopwatch = Stopwatch(self._device)
        behind = [
            (r, c, t[:-1]) for r, c, t in zip(rows, cached_lens, tokens, strict=True) if t[1:]
        ]
        self.cache.extend(*zip(*behind, strict=True))
        stopwatch.stop()
        cached_lens = _lengths_after(cached_lens, tokens, -1)
        guesses, seconds = bursts.run(rows, cached_lens, [new[-1:] for new in tokens], steps)
        return guesses, seconds + stopwatch.seconds()

    def _step_by_step(
        self, rows: list[int], cached_lens: list[int], tokens: list[list[int]], steps: int
    ) -> tuple[list[list[Guess]], float]:
        stopwatch = Stopwatch(self._device)
        logits = self._feed(rows, cached_lens, tokens)
        best = [self._top_tokens(logits, rows, _lengths_after(cached_lens, tokens))]
        for step in range(1, steps):
            self._protect_host_plan()
            grown = _lengths_after(cached_lens, tokens, step)
            logits = self._decode(rows, grown, best[-1][:, 0].long())
            best.append(self._top_tokens(logits, rows, grown))
        stopwatch.stop()
        return as_guesses(torch.stack(best, 1).cpu().numpy()), stopwatch.seconds()

    def _top_tokens(
        self, logits: torch.Tensor, rows: list[int], lengths: list[int]
    ) -> torch.Tensor:
        if not self._noise or self._noise.settings.keys().isdisjoint(rows):
            return likeliest_tokens(logits)
        where = to_device([rows, [length - 1 for length in lengths]], self._device)
        return self._noise.top_tokens(logits, *where)

    def _feed(
        self, rows: list[int], cached_lens: list[int], tokens: list[list[int]]
    ) -> torch.Tensor:
        counts = [len(new) for new in tokens]
        most = 1 if self.cache.is_sequential else CATCH_UP
        if max(counts) > most or sum(counts) > self._max_rows:
            return self.cache.extend(rows, cached_lens, tokens)
        # A few tokens of one sequence go in as rows of a decode batch, which replays its graph.
        # Each layer stores the KV of all rows before any row attends.
        repeated = [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        spans = zip(cached_lens, counts, strict=True)
        lengths = [cached + i + 1 for cached, count in spans for i in range(count)]
        flat = to_device([token for new in tokens for token in new], self._device)
        logits = self._decode(repeated, lengths, flat)
        if len(repeated) == len(rows):
            return logits
        return logits[to_device([end - 1 for end in accumulate(counts)], self._device)]

    def _decode(self, rows: list[int], lengths: list[int], tokens: torch.Tensor) -> torch.Tensor:
        # Looked up at each step, since a weight update makes a new copy.
        if self._may_use_int8 and (int8 := getattr(self._runner.model, "spectre_int8", None)):
            return int8.decode(self._runner.attn_backend, rows, lengths, tokens)
        return self.cache.decode(rows, lengths, tokens)

    def _protect_host_plan(self) -> None:
        """FlashInfer plans each step in one pinned buffer, which the last step may still need."""
        if self._device != "cpu" and self._runner.attn_backend.needs_cpu_seq_lens:
            torch.cuda.current_stream().synchronize()


def _new_cache(scheduler: Scheduler, share: float) -> DraftKvCache:
    if scheduler.is_hybrid_swa:
        fatal(
            "a drafter's sequences need all their KV in one pool. "
            "Start it with --disable-hybrid-swa-memory."
        )
    if table := state_table(scheduler.tp_worker.model_runner):
        return RecurrentDraftCache(scheduler, share, table)
    return DraftKvCache(scheduler, share)


def _lengths_after(cached_lens: list[int], tokens: list[list[int]], more: int = 0) -> list[int]:
    return [cached + len(new) + more for cached, new in zip(cached_lens, tokens, strict=True)]


def _fits_graphs(bursts: BurstRunner, cached_lens: list[int], tokens: list[list[int]]) -> bool:
    if bursts.graphs.is_sequential:  # each token is a replay
        return max(map(len, tokens)) <= MAX_BURST_STEPS
    spans = zip(_lengths_after(cached_lens, tokens), tokens, strict=True)
    reread = sum(length * (len(new) - 1) for length, new in spans)
    return reread <= _MAX_REREAD_TOKENS and sum(map(len, tokens)) <= bursts.max_tokens
