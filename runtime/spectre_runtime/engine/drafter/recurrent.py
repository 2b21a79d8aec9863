"""Draft sequences of a model with linear attention or Mamba layers.

Such a layer's state cannot be cut back as KV can. So each sequence has a ring of slots in the
server's state pool, and its state after n tokens lies in slot n % CHECKPOINTS. A step copies that
state into the next slot and advances it there. Rollback then moves nothing, and since the slots
follow from a step's position, graphs find them without the host.
"""

from collections.abc import Sequence
from operator import add

import torch
from sglang.kernels.ops.mamba.mamba_state_scatter_triton import track_mamba_states_all_layers
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool

from spectre_runtime.engine.drafter.kv import DraftKvCache, KvSequence, forward_stream
from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.passes.graphs import has_graphs

CHECKPOINTS = 8


class RecurrentDraftCache(DraftKvCache):
    is_sequential = True
    max_guesses = CHECKPOINTS

    def __init__(self, scheduler: Scheduler, share: float, table: HybridReqToTokenPool) -> None:
        super().__init__(scheduler, share)
        self._scheduler, self._table = scheduler, table
        self._slots_by_row: dict[int, list[int]] = {}
        # Row 0 is padding, and keeps slot 0, which SGLang sets aside for that.
        shape = (len(table.req_to_token), CHECKPOINTS)
        self._rings = torch.zeros(shape, dtype=torch.int64, device=self._device)
        # The most that SGLang takes for one running request, its cached checkpoints included.
        self._slots_per_row = self._runner.kv_cache_configurator._calculate_mamba_ratio()
        self._spare_slots = table.mamba_pool.size - self._slots_per_row * table.size
        self._has_triton = self._device != "cpu" or has_graphs(self._runner)
        self._blocked_rows: list[int] = []
        self.max_held_rows = max(self.max_held_rows, self._rows_for(1))

    def open(self) -> KvSequence | None:
        sequence = super().open()
        if sequence is None:
            return None
        allocator, slots = self._table.mamba_allocator, None
        if self._block_rows(len(self._slots_by_row) + 1):
            missing = CHECKPOINTS - allocator.available_size()
            if missing > 0 and self._tree_cache.supports_prefix_sharing():
                self._tree_cache.evict_for_alloc(EvictParams(mamba_num=missing))
            slots = allocator.alloc(CHECKPOINTS)
        if slots is None:
            self.close(sequence)
            return None
        self._slots_by_row[sequence.row] = ring = slots.tolist()
        self.held_states += CHECKPOINTS
        with forward_stream(self._scheduler, waited_for=False):
            self._rings[sequence.row] = to_device(ring, self._device)
            self._table.mamba_pool.clear_slots(self._rings[sequence.row, :1])
        return sequence

    def fork(self, parent: KvSequence, length: int) -> KvSequence | None:
        """Only at a page's edge, since the state at the start of the page may be gone."""
        length = min(length, parent.length)
        branch = None if length % self._page_size else super().fork(parent, length)
        if branch is not None:
            slot = length % CHECKPOINTS
            with forward_stream(self._scheduler, waited_for=False):
                source, copy = (self._rings[s.row, slot : slot + 1] for s in (parent, branch))
                self._table.mamba_pool.copy_from(source, copy)
        return branch

    def close(self, sequence: KvSequence) -> None:
        super().close(sequence)
        if ring := self._slots_by_row.pop(sequence.row, None):
            self._table.mamba_allocator.free(to_device(ring, self._device))
            self.held_states -= CHECKPOINTS
        self._block_rows(len(self._slots_by_row))

    def before_step(self, rows: torch.Tensor, positions: torch.Tensor) -> None:
        following = self._rings[rows, (positions + 1) % CHECKPOINTS]
        self._copy(self._rings[rows, positions % CHECKPOINTS], following)
        mapping = self._table.req_index_to_mamba_index_mapping
        mapping[rows] = following.to(mapping.dtype)

    def decode(
        self, rows: Sequence[int], lengths: Sequence[int], tokens: torch.Tensor
    ) -> torch.Tensor:
        self._move_states(rows, [length - 1 for length in lengths], lengths)
        return super().decode(rows, lengths, tokens)

    def extend(
        self, rows: Sequence[int], cached_lens: Sequence[int], tokens: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """It leaves no checkpoints on the way, so all tokens but the last must be committed."""
        self._move_states(rows, cached_lens, list(map(add, cached_lens, map(len, tokens))))
        return super().extend(rows, cached_lens, tokens)

    def _move_states(
        self, rows: Sequence[int], cached_lens: Sequence[int], lengths: Sequence[int]
    ) -> None:
        moves = [
            (row, *(self._slots_by_row[row][length % CHECKPOINTS] for length in span))
            for row, *span in zip(rows, cached_lens, lengths, strict=True)
        ]
        on_device, sources, copies = to_device(list(zip(*moves, strict=True)), self._device)
        self._copy(sources, copies)
        mapping = self._table.req_index_to_mamba_index_mapping
        mapping[on_device] = copies.to(mapping.dtype)

    def _copy(self, sources: torch.Tensor, copies: torch.Tensor) -> None:
        """From slot to slot. SGLang's `copy_from` would gather them all into a temporary first."""
        states = self._table.mamba_pool.mamba_cache
        if self._has_triton:
            (conv,), differs = states.conv, sources != copies
            track_mamba_states_all_layers(
                conv, states.temporal, sources, differs, copies, len(sources)
            )
            return
        for source, copy in zip(sources.tolist(), copies.tolist(), strict=True):
            for pool in (*states.conv, states.temporal):
                pool[:, copy] = pool[:, source]

    def _rows_for(self, sequences: int) -> int:
        """SGLang admits a request for each free row, and fails if it then finds no state slots."""
        needed = sequences * CHECKPOINTS - self._spare_slots
        return max(sequences, -(-needed // self._slots_per_row))

    def _block_rows(self, sequences: int) -> bool:
        """Holds the further rows whose share of the state pool these sequences take."""
        missing = self._rows_for(sequences) - self.held_rows
        if missing > 0:
            has_room = self.held_rows + missing <= self.max_held_rows
            if not (has_room and (rows := self._table.alloc_rows(missing))):
                return False
            self._blocked_rows += rows
        elif missing < 0:
            self._table.free_rows(self._blocked_rows[missing:])
            del self._blocked_rows[missing:]
        self.held_rows += missing
        return True
