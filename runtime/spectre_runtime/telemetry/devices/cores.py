"""Load of a worker's cores and memory of its processes, through psutil."""

import time
from collections.abc import Sequence
from itertools import groupby

import psutil

from spectre_runtime.telemetry.record import Process, WorkerRecord, roles_of
from spectre_runtime.telemetry.snapshot import Device

# Finding children reads every process on the machine, and a server's children seldom change.
FAMILY_REFRESH_S = 30.0


class CoreReader:
    def __init__(self) -> None:
        self._times = _core_times()
        self._loads: dict[int, float] = {}
        self._families: dict[Process, list[psutil.Process]] = {}
        self._families_found = time.monotonic()

    def advance(self) -> None:
        """Make the loads those of the stretch since the last call."""
        times = _core_times()
        self._loads = {
            core: min(1.0, max(0.0, 1 - (idle - idle_before) / (total - total_before)))
            for core, ((idle, total), (idle_before, total_before)) in enumerate(
                zip(times, self._times, strict=False)
            )
            if total > total_before
        }
        self._times = times
        if time.monotonic() - self._families_found > FAMILY_REFRESH_S:
            self._families, self._families_found = {}, time.monotonic()

    def read(self, cores: Sequence[int], workers: Sequence[WorkerRecord]) -> Device:
        """No `cores` means that the workers may run anywhere."""
        loads = [self._loads[core] for core in cores or self._loads if core in self._loads]
        resident = sum(self._resident(worker.process) for worker in workers if worker.process)
        return Device(
            kind="cpu",
            name=name_cores(cores),
            roles=roles_of(workers),
            load=sum(loads) / len(loads) if loads else None,
            memory_used=resident or None,
            memory_total=psutil.virtual_memory().total,
        )

    def _resident(self, leader: Process) -> int:
        if leader not in self._families:
            self._families[leader] = _family(leader.pid)
        return sum(map(_resident_bytes, self._families[leader]))


def name_cores(cores: Sequence[int]) -> str:
    if not cores:
        return "all cores"
    runs = [
        [core for _, core in run]
        for _, run in groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])
    ]
    spans = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"core {spans}" if len(cores) == 1 else f"cores {spans}"


def _core_times() -> list[tuple[float, float]]:
    """Idle and total seconds of each core. Guest time is part of user time already."""
    return [
        (times.idle + times.iowait, sum(times) - times.guest - times.guest_nice)
        for times in psutil.cpu_times(percpu=True)
    ]


def _family(pid: int) -> list[psutil.Process]:
    try:
        leader = psutil.Process(pid)
        return [leader, *leader.children(recursive=True)]
    except psutil.Error:
        return []


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0
