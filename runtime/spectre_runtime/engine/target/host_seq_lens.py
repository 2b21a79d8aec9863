"""Sequence lengths on the host, for attention backends that plan there, such as FlashInfer.

SGLang would fetch them from the device before every speculative step. After a plain round they are
known without that wait.
"""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch.cuda import Event


class HostSeqLens:
    def __init__(self, device: str) -> None:
        self._new_event = torch.get_device_module(device).Event
        self._length_by_row: dict[int, int] = {}
        self._pending_rows: dict[int, int] = {}  # each row's place in the last wide round
        self._pending_copy: tuple[torch.Tensor, Event] | None = None
        self._plan_uploaded: Event | None = None

    def prefilled(self, batch: ScheduleBatch) -> None:
        for row, length in zip(_rows(batch), batch.seq_lens_cpu.tolist(), strict=True):
            self._length_by_row[row] = length
            self._pending_rows.pop(row, None)  # the row may have belonged to another request

    def plan_uploaded(self, *_: object) -> None:
        """FlashInfer plans each pass in the same pinned buffer, so the next plan waits for this."""
        self._plan_uploaded = self._new_event()
        self._plan_uploaded.record()

    def for_batch(self, batch: ScheduleBatch) -> torch.Tensor:
        if self._plan_uploaded is not None:
            self._plan_uploaded.synchronize()  # the start of the running pass, not its end
            self._plan_uploaded = None
        if self._pending_copy is not None:
            on_host, copied = self._pending_copy
            copied.synchronize()
            lengths = on_host.tolist()
            for row, place in self._pending_rows.items():
                self._length_by_row[row] = lengths[place]
            self._pending_copy, self._pending_rows = None, {}
        return torch.tensor([self._length_by_row[row] for row in _rows(batch)])

    def verified(self, batch: ScheduleBatch, is_plain: bool, new_lengths: torch.Tensor) -> None:
        """A round with a head is not plain: its backend's plan, too, must have been uploaded."""
        if is_plain:
            if self._plan_uploaded is None:  # a pass with no graph
                self.plan_uploaded()
            for row in _rows(batch):
                self._length_by_row[row] += 1
            return
        self._pending_rows = {row: place for place, row in enumerate(_rows(batch))}
        on_host, copied = new_lengths.to("cpu", non_blocking=True), self._new_event()
        copied.record()
        self._pending_copy = on_host, copied


def _rows(batch: ScheduleBatch) -> list[int]:
    return batch.req_pool_indices_cpu.tolist()
