"""The devices that a deployment's workers run on, read without holding up the caller."""

import threading
import time
from collections.abc import Sequence

from spectre_runtime.telemetry.devices.cores import CoreReader, name_cores
from spectre_runtime.telemetry.devices.gpus import GpuReader
from spectre_runtime.telemetry.record import WorkerRecord, roles_of
from spectre_runtime.telemetry.snapshot import Device

CACHE_S = 0.9
# A healthy reading takes a millisecond or two. A sick GPU can hang NVML for good.
WAIT_S = 0.02
UNKNOWN_AFTER_S = 5.0


class DeviceSampler:
    def __init__(self) -> None:
        self._gpus = GpuReader()
        self._cores = CoreReader()
        self._reader: threading.Thread | None = None
        self._starting = threading.Lock()
        self._devices: list[Device] = []
        self._read_at = float("-inf")

    def sample(self, workers: Sequence[WorkerRecord]) -> list[Device]:
        """The latest reading. It waits for a new one for WAIT_S at most."""
        with self._starting:
            reading = self._reader is not None and self._reader.is_alive()
            if not reading and (time.monotonic() - self._read_at > CACHE_S or not self._devices):
                self._reader = threading.Thread(target=self._read, args=[workers], daemon=True)
                self._reader.start()
                self._reader.join(WAIT_S)
        if time.monotonic() - self._read_at > UNKNOWN_AFTER_S:
            return _unread(workers)
        return self._devices

    def _read(self, workers: Sequence[WorkerRecord]) -> None:
        devices = [self._gpus.read(uuid, roles_of(on)) for uuid, on in _by_gpu(workers).items()]
        if placed := _by_cores(workers):
            self._cores.advance()
            devices += [self._cores.read(cores, on) for cores, on in placed.items()]
        self._devices, self._read_at = devices, time.monotonic()


def _unread(workers: Sequence[WorkerRecord]) -> list[Device]:
    return [
        Device(kind="gpu", name=uuid, roles=roles_of(on)) for uuid, on in _by_gpu(workers).items()
    ] + [
        Device(kind="cpu", name=name_cores(cores), roles=roles_of(on))
        for cores, on in _by_cores(workers).items()
    ]


def _by_gpu(workers: Sequence[WorkerRecord]) -> dict[str, list[WorkerRecord]]:
    placed: dict[str, list[WorkerRecord]] = {}
    for worker in workers:
        for uuid in worker.gpus:
            placed.setdefault(uuid, []).append(worker)
    return placed


def _by_cores(workers: Sequence[WorkerRecord]) -> dict[tuple[int, ...], list[WorkerRecord]]:
    placed: dict[tuple[int, ...], list[WorkerRecord]] = {}
    for worker in workers:
        if not worker.gpus:
            placed.setdefault(tuple(sorted(worker.cpus)), []).append(worker)
    return placed
