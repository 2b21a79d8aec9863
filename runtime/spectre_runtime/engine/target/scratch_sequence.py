"""One private sequence in the target's pools, for the checks and timings at start-up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.model_executor.model_runner import ModelRunner

from spectre_runtime.engine.passes import batches
from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.passes.pools import state_table
from spectre_runtime.engine.startup.fatal import fatal

_PREFILL_CHUNK = 512


class ScratchSequence:
    """A batch may hold it many times over. Each copy has the same KV, and a state of its own."""

    def __init__(self, runner: ModelRunner, rows: list[int], states: torch.Tensor | None) -> None:
        self._runner, self._rows, self._states = runner, rows, states
        self._prefix: Sequence[int] = ()

    def rows(self, count: int) -> list[int]:
        return self._rows * count if self._states is None else self._rows[:count]

    def prefill(self, prefix: Sequence[int]) -> None:
        self._prefix, table = prefix, state_table(self._runner)
        if table and self._states is not None:
            table.mamba_pool.clear_slots(self._states[:1])
        for start in range(0, len(prefix), _PREFILL_CHUNK):
            chunk = prefix[start : start + _PREFILL_CHUNK]
            batches.extend(self._runner, self._rows[:1], [start], [chunk])

    def rewind(self, count: int = 1) -> None:
        """Puts so many copies back at the end of the prefix. KV needs nothing for that."""
        table, states = state_table(self._runner), self._states
        if table and states is not None:
            self.prefill(self._prefix)
            if count > 1:
                table.mamba_pool.copy_from(states[:1].repeat(count - 1), states[1:count])


@contextmanager
def scratch_sequence(worker: TpModelWorker, length: int) -> Iterator[ScratchSequence]:
    runner, (table, allocator) = worker.model_runner, worker.get_memory_pool()
    slots = _allocate(allocator, -(-length // allocator.page_size) * allocator.page_size, runner)
    if slots is None:
        fatal("the target's KV pool cannot hold one round. Raise --max-total-tokens.")
    hybrid = state_table(runner)
    rows = table.alloc_rows(table.size if hybrid else 1)
    on_device = to_device(rows, runner.device)
    in_row = slots[: table.req_to_token.shape[1]]  # its last page may reach past the row
    table.req_to_token[on_device, : len(in_row)] = in_row.to(table.req_to_token.dtype)
    states = hybrid.mamba_allocator.alloc(len(rows)) if hybrid else None
    if hybrid and states is not None:
        hybrid.req_index_to_mamba_index_mapping[on_device] = states.to(torch.int32)
    try:
        yield ScratchSequence(runner, rows, states)
    finally:
        allocator.free(slots)
        table.free_rows(rows)
        if hybrid and states is not None:
            hybrid.mamba_allocator.free(states)
        torch.get_device_module(runner.device).synchronize()  # rounds use other streams


def _allocate(
    allocator: BaseTokenToKVPoolAllocator, tokens: int, runner: ModelRunner
) -> torch.Tensor | None:
    if allocator.page_size == 1 or not runner.is_hybrid_swa:
        return allocator.alloc(tokens)
    # A sliding-window pool hands out pages only as the extension of a sequence.
    cached, length, last_slot = (torch.tensor([number]) for number in (0, tokens, -1))
    device = runner.device
    return allocator.alloc_extend(
        cached.to(device), cached, length.to(device), length, last_slot.to(device), tokens
    )
