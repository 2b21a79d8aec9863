"""Draft sequences in the server's own request table and KV pool.

`DraftKvCache` is also the interface by which any model's state is held, forked and rolled back.
`recurrent.py` has the other implementation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import evict_from_tree_cache

from spectre_runtime.engine.passes import batches
from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.link.protocol.messages import MAX_CHAIN

# Slots are taken in bulk: on CUDA, learning which they are means waiting for the device.
_REFILL_TOKENS = 256
# A sequence grows by this many tokens at a time, so that few bursts start with a table write.
_GROWTH_TOKENS = 32
# Bytes a second at which attention reads KV, roughly. A target corrects it from timings.
_GPU_BANDWIDTH, _CPU_BANDWIDTH = 2.5e12, 2e10


@dataclass(eq=False, slots=True)
class KvSequence:
    row: int
    length: int = 0  # tokens whose KV is held
    borrowed_pages: int = 0  # leading pages that belong to the parent
    pages: list[int] = field(default_factory=list)  # its own, after those


class DraftKvCache:
    is_sequential = False  # a step takes at most one token of each sequence
    max_guesses = MAX_CHAIN  # how far a sequence can be rolled back

    def __init__(self, scheduler: Scheduler, share: float) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._request_table = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._tree_cache = scheduler.tree_cache
        self._device = scheduler.device
        self._page_size = self._allocator.page_size
        self._spare_pages: list[int] = []
        self._row_length = self._request_table.req_to_token.shape[1]
        # Pages that the table lacks, and the cell of the flattened table at which each begins.
        self._unwritten_pages: list[int] = []
        self._unwritten_cells: list[int] = []
        self.kv_cap = int(scheduler.max_total_num_tokens * share)
        bandwidth = _CPU_BANDWIDTH if self._device == "cpu" else _GPU_BANDWIDTH
        pool_bytes = self._allocator.get_kvcache().mem_usage * 2**30
        self.kv_read = float(pool_bytes / scheduler.max_total_num_tokens / bandwidth)  # a token's
        self.max_held_rows = max(1, int(self._request_table.size * share))
        self.headroom = 0  # tokens that `reserve` keeps free beyond what is asked, if it can
        self.held_rows = 0
        self.held_tokens = 0
        self.held_states = 0

    def open(self) -> KvSequence | None:
        rows = self._request_table.alloc_rows(1) if self.held_rows < self.max_held_rows else None
        if not rows:
            return None
        self.held_rows += 1
        return KvSequence(rows[0])

    def fork(self, parent: KvSequence, length: int) -> KvSequence | None:
        """Only whole pages are shared. The branch computes the rest of the last one again."""
        branch = self.open()
        if branch is not None:
            branch.borrowed_pages = min(length, parent.length) // self._page_size
            branch.length = shared = branch.borrowed_pages * self._page_size
            table = self._request_table.req_to_token
            table[branch.row, :shared] = table[parent.row, :shared]
        return branch

    def promote(self, branch: KvSequence, parent: KvSequence) -> None:
        self._free_past(parent, branch.borrowed_pages * self._page_size)
        parent.pages += branch.pages
        branch.pages, branch.borrowed_pages, parent.pages = parent.pages, 0, []
        self.close(parent)

    def truncate(self, sequence: KvSequence, length: int) -> None:
        """Its pages stay, since it will grow into them again."""
        if length < sequence.length:
            sequence.length = length

    def close(self, sequence: KvSequence) -> None:
        self.write_table()  # or a pending write could land in the row's next owner
        self._free_past(sequence, 0)
        self._request_table.free_rows([sequence.row])
        self.held_rows -= 1

    def has_room(self, sequence: KvSequence, length: int) -> bool:
        return length <= (sequence.borrowed_pages + len(sequence.pages)) * self._page_size

    def reserve(self, sequence: KvSequence, length: int) -> bool:
        if self.has_room(sequence, length + self.headroom):
            return True
        roomy = length + self.headroom + _GROWTH_TOKENS
        # A branch is short-lived, so it gets no room to spare.
        may_grow_ahead = not sequence.borrowed_pages and roomy + self._page_size <= self._row_length
        if may_grow_ahead and self._grow(sequence, roomy):
            return True
        return self.has_room(sequence, length) or self._grow(sequence, length)

    def write_table(self) -> None:
        """Enter the pages reserved since the last pass, all at once."""
        if not self._unwritten_pages:
            return
        cells, slots = to_device([self._unwritten_cells, self._unwritten_pages], self._device)
        if self._page_size > 1:
            within = torch.arange(self._page_size, device=self._device)
            cells, slots = cells[:, None] + within, slots[:, None] * self._page_size + within
        table = self._request_table.req_to_token
        table.view(-1)[cells] = slots.to(table.dtype)
        self._unwritten_cells, self._unwritten_pages = [], []

    def before_step(self, rows: torch.Tensor, positions: torch.Tensor) -> None:
        """Inside a graph, before each row takes the token at its position."""

    def decode(
        self, rows: Sequence[int], lengths: Sequence[int], tokens: torch.Tensor
    ) -> torch.Tensor:
        return batches.decode(self._runner, rows, lengths, tokens)

    def extend(
        self, rows: Sequence[int], cached_lens: Sequence[int], tokens: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        return batches.extend(self._runner, rows, cached_lens, tokens)

    def give_back(self, everything: bool = False) -> bool:
        """Return spare pages to the server. True if there were any to return."""
        keep = 0 if everything or not self.held_rows else 2 * self._refill_pages()
        if len(self._spare_pages) <= keep:
            return False
        surplus = self._spare_pages[keep // 2 :]
        del self._spare_pages[keep // 2 :]
        self._allocator.free_page_ids(to_device(surplus, self._device))
        self.held_tokens -= len(surplus) * self._page_size
        return True

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _refill_pages(self) -> int:
        wanted = max(_REFILL_TOKENS, 2 * _GROWTH_TOKENS * self.held_rows)
        return self._pages_for(wanted)

    def _free_past(self, sequence: KvSequence, length: int) -> None:
        """A page goes only when none of its tokens is kept."""
        self.truncate(sequence, length)
        kept = max(0, self._pages_for(sequence.length) - sequence.borrowed_pages)
        self._spare_pages += reversed(sequence.pages[kept:])
        del sequence.pages[kept:]

    def _grow(self, sequence: KvSequence, length: int) -> bool:
        held = sequence.borrowed_pages + len(sequence.pages)
        missing = self._pages_for(length) - held
        if missing > len(self._spare_pages) and not self._refill(missing - len(self._spare_pages)):
            return False
        pages = self._spare_pages[: -missing - 1 : -1]
        del self._spare_pages[-missing:]
        sequence.pages += pages
        self._unwritten_pages += pages
        first = sequence.row * self._row_length + held * self._page_size
        self._unwritten_cells += range(first, first + missing * self._page_size, self._page_size)
        return True

    def _refill(self, pages: int) -> bool:
        for count in (max(pages, self._refill_pages()), pages):
            tokens = count * self._page_size
            if self.held_tokens + tokens > self.kv_cap:
                continue
            evict_from_tree_cache(self._tree_cache, tokens)
            slots = self._allocator.alloc(tokens)
            if slots is not None:
                self._spare_pages += (slots[:: self._page_size] // self._page_size).flip(0).tolist()
                self.held_tokens += tokens
                return True
        return False


@contextmanager
def forward_stream(scheduler: Scheduler, waited_for: bool = True) -> Iterator[None]:
    """Orders work after the scheduler's writes and any pass for its own requests."""
    if scheduler.device == "cpu" or not scheduler.enable_overlap:
        yield
        return
    with scheduler.forward_stream_ctx:
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
        yield
    if waited_for:  # by the host, before the scheduler goes on, so that needs no barrier
        scheduler.tp_worker.model_runner.shared_read_done_event = None
