"""The few things that differ between a CUDA device and a CPU."""

import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from spectre_runtime.engine.cpu.process import CORES
from spectre_runtime.link.protocol.messages import Device

# Beside a GPU, a scheduler that expects a frame polls for this long before it sleeps. Waking from
# sleep takes up to a millisecond, and the GPU would idle meanwhile.
SPIN_S = 0.1


def describe_device(device: str, only_current: bool = False) -> Device:
    """`only_current`: the process may see more GPUs than the one that it uses."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # the same in every container of a node
    machine = boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()
    if device == "cpu":
        return Device(machine, tuple(f"cpu{core}" for core in CORES))
    ordinals = [torch.cuda.current_device()] if only_current else range(torch.cuda.device_count())
    gpus = map(torch.cuda.get_device_properties, ordinals)
    return Device(machine, tuple(str(gpu.uuid) for gpu in gpus))


def to_device(values: Any, device: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Without waiting for the device, which a copy from pageable memory may do."""
    host = torch.tensor(values, dtype=dtype, pin_memory=device != "cpu")
    return host.to(device, non_blocking=True)


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    """Memory that the device can copy to and from while the host goes on."""
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=device != "cpu")


def cells_of(buffer: torch.Tensor) -> memoryview:
    """A host buffer of int64, flat. Writing an `array("q")` to it beats any torch call."""
    return buffer.numpy().reshape(-1).data.cast("B").cast("q")


class Stopwatch:
    """Device time from `start` to `stop`. On CUDA, launching a pass takes far less than that."""

    def __init__(self, device: str, running: bool = True) -> None:
        self._events = None
        if device != "cpu":
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        if running:
            self.start()

    def start(self) -> None:
        if self._events:
            self._events[0].record()
        self.started = self.ended = time.monotonic()

    def stop(self) -> None:
        self.ended = time.monotonic()
        if self._events:
            self._events[1].record()

    def is_done(self) -> bool:
        return self._events is None or self._events[1].query()

    def seconds(self) -> float:
        """Waits for the device. Afterwards `ended` is about when the device finished."""
        if self._events is None:
            return self.ended - self.started
        self._events[1].synchronize()
        self.ended = time.monotonic()
        return self._events[0].elapsed_time(self._events[1]) / 1e3

    def gap_after(self, earlier: "Stopwatch") -> float:
        """Seconds on the device from the end of `earlier` to this start. Both must be done."""
        if self._events is None or earlier._events is None:
            return self.started - earlier.ended
        return earlier._events[1].elapsed_time(self._events[0]) / 1e3
