"""Load, memory and power of a deployment's GPUs (through NVML) and cores (through psutil)."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from statistics import fmean

import psutil
import pynvml

from spectre_runtime.telemetry.record import Process, WorkerRecord, roles_of
from spectre_runtime.telemetry.snapshot import DeviceLoad

CACHE_S = 0.9
# A healthy reading takes a millisecond or two. A sick GPU can hang NVML for good.
WAIT_S = 0.02
UNKNOWN_AFTER_S = 5.0
# Finding children reads every process on the machine, and a server's children seldom change.
FAMILY_REFRESH_S = 30.0

Place = str | tuple[int, ...]  # a GPU's UUID, or cores; no cores means all of them


class DeviceSampler:
    def __init__(self) -> None:
        self._reader = threading.Thread()
        self._starting = threading.Lock()
        self._devices: list[DeviceLoad] = []
        self._read_at = float("-inf")
        self._has_nvml = False
        self._core_times = _core_times()
        self._families: dict[Process, list[psutil.Process]] = {}
        self._families_found = time.monotonic()

    def sample(self, workers: Sequence[WorkerRecord]) -> list[DeviceLoad]:
        """The latest reading. It waits for a new one for WAIT_S at most."""
        with self._starting:
            is_due = time.monotonic() - self._read_at > CACHE_S or not self._devices
            if is_due and not self._reader.is_alive():
                self._reader = threading.Thread(target=self._read, args=[workers], daemon=True)
                self._reader.start()
                self._reader.join(WAIT_S)
        if time.monotonic() - self._read_at > UNKNOWN_AFTER_S:
            return [_unread(place, on) for place, on in _by_place(workers).items()]
        return self._devices

    def _read(self, workers: Sequence[WorkerRecord]) -> None:
        loads, devices = self._core_loads(), []
        for place, on in _by_place(workers).items():
            devices.append(device := _unread(place, on))
            if isinstance(place, str):
                self._read_gpu(device, place)
                continue
            known = [loads[core] for core in place or loads if core in loads]
            device.load = fmean(known) if known else None
            device.memory_used = sum(self._resident(w.process) for w in on if w.process) or None
            device.memory_total = psutil.virtual_memory().total
        self._devices, self._read_at = devices, time.monotonic()

    def _read_gpu(self, device: DeviceLoad, uuid: str) -> None:
        """What NVML cannot tell stays unknown: a MIG slice has no load or power of its own."""
        unknown = suppress(pynvml.NVMLError)
        with unknown:
            if not self._has_nvml:
                pynvml.nvmlInit()
                self._has_nvml = True
            gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            device.name = uuid[:12]  # unique on a machine, since it labels the device's metrics
            if not uuid.startswith("MIG-"):
                with unknown:
                    device.name = f"GPU {pynvml.nvmlDeviceGetIndex(gpu)}"
            with unknown:
                device.name += " " + pynvml.nvmlDeviceGetName(gpu).removeprefix("NVIDIA ")
            with unknown:
                memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
                device.memory_used, device.memory_total = memory.used, memory.total
            with unknown:
                device.load = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
            device.power_w = pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000

    def _core_loads(self) -> dict[int, float]:
        """Since the last call. psutil's own `cpu_percent` starts afresh on each new thread."""
        before, self._core_times = self._core_times, _core_times()
        pairs = enumerate(zip(self._core_times, before, strict=False))
        return {
            core: min(1.0, max(0.0, 1 - (idle - idle_before) / (total - total_before)))
            for core, ((idle, total), (idle_before, total_before)) in pairs
            if total > total_before
        }

    def _resident(self, leader: Process) -> int:
        if time.monotonic() - self._families_found > FAMILY_REFRESH_S:
            self._families, self._families_found = {}, time.monotonic()
        if leader not in self._families:
            with suppress(psutil.Error):
                process = psutil.Process(leader.pid)
                self._families[leader] = [process, *process.children(recursive=True)]
        resident = 0
        for process in self._families.get(leader, ()):
            with suppress(psutil.Error):
                resident += process.memory_info().rss
        return resident


def name_cores(cores: Sequence[int]) -> str:
    if not cores:
        return "all cores"
    runs = [
        [core for _, core in run]
        for _, run in groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])
    ]
    spans = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"core {spans}" if len(cores) == 1 else f"cores {spans}"


def _by_place(workers: Sequence[WorkerRecord]) -> dict[Place, list[WorkerRecord]]:
    placed: dict[Place, list[WorkerRecord]] = {}
    for worker in sorted(workers, key=lambda worker: not worker.gpus):
        places: Sequence[Place] = worker.gpus or [tuple(sorted(worker.cpus))]
        for place in places:
            placed.setdefault(place, []).append(worker)
    return placed


def _unread(place: Place, workers: Sequence[WorkerRecord]) -> DeviceLoad:
    if isinstance(place, str):
        return DeviceLoad(kind="gpu", name=place, roles=roles_of(workers))
    return DeviceLoad(kind="cpu", name=name_cores(place), roles=roles_of(workers))


def _core_times() -> list[tuple[float, float]]:
    """Idle and total seconds of each core. Guest time is part of user time already."""
    return [
        (times.idle + times.iowait, sum(times) - times.guest - times.guest_nice)
        for times in psutil.cpu_times(percpu=True)
    ]
