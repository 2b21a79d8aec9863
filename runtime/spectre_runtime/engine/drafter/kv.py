"""Draft sequences in the server's own request table and KV pool."""

from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.mem_cache.common import evict_from_tree_cache

from spectre_runtime.engine.device import to_device

# Slots are taken in bulk: on CUDA, learning which they are means waiting for the device.
_REFILL_TOKENS = 256
# A sequence grows by this many tokens at a time, so that few bursts start with a table write.
_GROWTH_TOKENS = 32


@dataclass(eq=False, slots=True)
class Sequence:
    row: int
    length: int = 0  # tokens whose KV is held
    borrowed: int = 0  # leading pages that belong to the parent
    pages: list[int] = field(default_factory=list)  # its own, after those


class DraftKv:
    def __init__(self, scheduler: Any, share: float) -> None:
        self._rows = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._tree_cache = scheduler.tree_cache
        self._device = scheduler.device
        self._page = self._allocator.page_size
        self._spare: list[int] = []
        self._row_length = self._rows.req_to_token.shape[1]
        # Pages that the table lacks, and the cell of the flattened table at which each begins.
        self._unwritten_pages: list[int] = []
        self._unwritten_cells: list[int] = []
        self.kv_cap = int(scheduler.max_total_num_tokens * share)
        self.row_cap = max(1, int(self._rows.size * share))
        self.headroom = 0  # tokens that `reserve` keeps free beyond what is asked, if it can
        self.held_rows = 0
        self.held_tokens = 0

    def open(self) -> Sequence | None:
        rows = self._rows.alloc_rows(1) if self.held_rows < self.row_cap else None
        if not rows:
            return None
        self.held_rows += 1
        return Sequence(rows[0])

    def fork(self, parent: Sequence, length: int) -> Sequence | None:
        """Only whole pages are shared. The branch computes the rest of the last one again."""
        branch = self.open()
        if branch is not None:
            branch.borrowed = min(length, parent.length) // self._page
            branch.length = shared = branch.borrowed * self._page
            table = self._rows.req_to_token
            table[branch.row, :shared] = table[parent.row, :shared]
        return branch

    def promote(self, branch: Sequence, parent: Sequence) -> None:
        self._free_past(parent, branch.borrowed * self._page)
        parent.pages += branch.pages
        branch.pages, branch.borrowed, parent.pages = parent.pages, 0, []
        self.close(parent)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Its pages stay, since it will grow into them again."""
        if length < sequence.length:
            sequence.length = length

    def close(self, sequence: Sequence) -> None:
        self.write_table()  # or a pending write could land in the row's next owner
        self._free_past(sequence, 0)
        self._rows.free_rows([sequence.row])
        self.held_rows -= 1

    def has_room(self, sequence: Sequence, length: int) -> bool:
        return length <= (sequence.borrowed + len(sequence.pages)) * self._page

    def reserve(self, sequence: Sequence, length: int) -> bool:
        if self.has_room(sequence, length + self.headroom):
            return True
        roomy = length + self.headroom + _GROWTH_TOKENS
        lasts = not sequence.borrowed and roomy + self._page <= self._row_length  # branches do not
        if lasts and self._grow(sequence, roomy):
            return True
        return self.has_room(sequence, length) or self._grow(sequence, length)

    def write_table(self) -> None:
        """Enter the pages reserved since the last pass, all at once."""
        if not self._unwritten_pages:
            return
        cells, slots = to_device([self._unwritten_cells, self._unwritten_pages], self._device)
        if self._page > 1:
            within = torch.arange(self._page, device=self._device)
            cells, slots = cells[:, None] + within, slots[:, None] * self._page + within
        table = self._rows.req_to_token
        table.view(-1)[cells] = slots.to(table.dtype)
        self._unwritten_cells, self._unwritten_pages = [], []

    def give_back(self, everything: bool = False) -> bool:
        """Return spare pages to the server. True if there were any to return."""
        keep = 0 if everything or not self.held_rows else 2 * self._refill_pages()
        if len(self._spare) <= keep:
            return False
        surplus = self._spare[keep // 2 :]
        del self._spare[keep // 2 :]
        self._allocator.free_page_ids(to_device(surplus, self._device))
        self.held_tokens -= len(surplus) * self._page
        return True

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def _refill_pages(self) -> int:
        wanted = max(_REFILL_TOKENS, 2 * _GROWTH_TOKENS * self.held_rows)
        return self._pages_for(wanted)

    def _free_past(self, sequence: Sequence, length: int) -> None:
        """A page goes only when none of its tokens is kept."""
        self.truncate(sequence, length)
        kept = max(0, self._pages_for(sequence.length) - sequence.borrowed)
        self._spare += reversed(sequence.pages[kept:])
        del sequence.pages[kept:]

    def _grow(self, sequence: Sequence, length: int) -> bool:
        held = sequence.borrowed + len(sequence.pages)
        missing = self._pages_for(length) - held
        if missing > len(self._spare) and not self._refill(missing - len(self._spare)):
            return False
        pages = self._spare[: -missing - 1 : -1]
        del self._spare[-missing:]
        sequence.pages += pages
        self._unwritten_pages += pages
        first = sequence.row * self._row_length + held * self._page
        self._unwritten_cells += range(first, first + missing * self._page, self._page)
        return True

    def _refill(self, pages: int) -> bool:
        for count in (max(pages, self._refill_pages()), pages):
            tokens = count * self._page
            if self.held_tokens + tokens > self.kv_cap:
                continue
            evict_from_tree_cache(self._tree_cache, tokens)
            slots = self._allocator.alloc(tokens)
            if slots is not None:
                self._spare += (slots[:: self._page] // self._page).flip(0).tolist()
                self.held_tokens += tokens
                return True
        return False
