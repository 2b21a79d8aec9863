"""Sequence lengths on the host, for attention backends that plan there, such as FlashInfer.

SGLang would fetch them from the device before every speculative step. After a plain round they are
known without that wait.
"""

from typing import Any

import torch


class HostLengths:
    def __init__(self, device: str) -> None:
        self._new_event = torch.get_device_module(device).Event
        self._by_row: dict[int, int] = {}
        self._unknown: dict[int, int] = {}  # rows of the last wide round, and their places in it
        self._arrival: tuple[torch.Tensor, Any] | None = None
        self._plan_uploaded: Any = None

    def prefilled(self, batch: Any) -> None:
        for row, length in zip(_rows(batch), batch.seq_lens_cpu.tolist(), strict=True):
            self._by_row[row] = length
            self._unknown.pop(row, None)  # it may have had another owner

    def plan_uploaded(self, *_: object) -> None:
        """FlashInfer plans each pass in the same pinned buffer, so the next plan waits for this."""
        self._plan_uploaded = self._new_event()
        self._plan_uploaded.record()

    def of(self, batch: Any) -> torch.Tensor:
        if self._plan_uploaded is not None:
            self._plan_uploaded.synchronize()  # the start of the running pass, not its end
            self._plan_uploaded = None
        if self._arrival is not None:
            on_host, copied = self._arrival
            copied.synchronize()
            lengths = on_host.tolist()
            self._by_row |= {row: lengths[place] for row, place in self._unknown.items()}
            self._arrival, self._unknown = None, {}
        return torch.tensor([self._by_row[row] for row in _rows(batch)])

    def verified(self, batch: Any, width: int, new_lengths: torch.Tensor) -> None:
        if width == 1:
            if self._plan_uploaded is None:  # a pass with no graph
                self.plan_uploaded()
            for row in _rows(batch):
                self._by_row[row] += 1
            return
        self._unknown = {row: place for place, row in enumerate(_rows(batch))}
        self._arrival = new_lengths.to("cpu", non_blocking=True), self._new_event()
        self._arrival[1].record()


def _rows(batch: Any) -> list[int]:
    return batch.req_pool_indices_cpu.tolist()
