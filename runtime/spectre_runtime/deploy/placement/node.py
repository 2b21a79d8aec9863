"""What this machine offers: its cores, its memory and the GPUs that CUDA would show."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, in PCI order. A MIG instance has its parent's.
    uuid: str
    name: str
    total: int
    free: int

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def mask_entry(self) -> str:
        """Its name in a worker's CUDA_VISIBLE_DEVICES. SGLang's all-reduce reads only numbers."""
        return self.uuid if self.is_mig else str(self.index)


@dataclass(frozen=True)
class Node:
    cpu_name: str
    cpus: tuple[int, ...]
    memory: int
    gpus: tuple[Gpu, ...] = ()  # numbered as CUDA numbers them under the mask
    driver: str | None = None
    cuda_version: int | None = None  # the newest that the driver runs, as 13000 for 13.0
    why_no_gpu: str = "no NVIDIA driver was found"


def this_node() -> Node:
    host = (_cpu_name(), tuple(sorted(os.sched_getaffinity(0))), _memory_limit())
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Node(*host)
    except pynvml.NVMLError as error:
        return Node(*host, why_no_gpu=f"NVML failed ({error})")
    try:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Node(
            *host,
            gpus=tuple(visible(_installed_gpus(), mask)),
            driver=pynvml.nvmlSystemGetDriverVersion(),
            cuda_version=pynvml.nvmlSystemGetCudaDriverVersion(),
            why_no_gpu="NVML lists none" if mask is None else f"CUDA_VISIBLE_DEVICES is {mask!r}",
        )
    except pynvml.NVMLError as error:
        return Node(*host, why_no_gpu=f"NVML failed ({error})")
    finally:
        pynvml.nvmlShutdown()


def visible(gpus: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: the list ends at its first invalid entry."""
    if mask is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        if entry.isdecimal():
            matches = [gpu for gpu in gpus if gpu.index == int(entry)][:1]
        else:  # a UUID, or an unambiguous start of one
            matches = [gpu for gpu in gpus if len(entry) > 4 and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _installed_gpus() -> list[Gpu]:
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # A container may list a device that it is not allowed to use.
        with suppress(pynvml.NVMLError_NoPermission, pynvml.NVMLError_GpuIsLost):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus += [_describe(index, part) for part in _mig_instances(handle) or [handle]]
    return gpus


def _mig_instances(handle: Any) -> list[Any]:
    instances = []
    with suppress(pynvml.NVMLError_NotSupported):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError_NotFound):
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances


def _describe(index: int, handle: Any) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:  # the GPU uses the host's memory
        total, free = _memory_limit(), psutil.virtual_memory().available
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, name, total, free)


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
