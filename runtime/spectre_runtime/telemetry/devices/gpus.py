"""Load, memory and power of NVIDIA GPUs, through NVML."""

from collections.abc import Callable
from typing import Any

import pynvml

from spectre_runtime.telemetry.snapshot import Device


class GpuReader:
    def __init__(self) -> None:
        self._handles: dict[str, object] = {}

    def read(self, uuid: str, roles: list[str]) -> Device:
        """What NVML cannot tell stays unknown: a MIG slice has no load or power of its own."""
        handle = self._handle(uuid)
        if handle is None:
            return Device(kind="gpu", name=uuid, roles=roles)
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        return Device(
            kind="gpu",
            name=_name(uuid, handle),
            roles=roles,
            load=None if rates is None else rates.gpu / 100,
            memory_used=None if memory is None else memory.used,
            memory_total=None if memory is None else memory.total,
            power_w=None if milliwatts is None else milliwatts / 1000,
        )

    def _handle(self, uuid: str) -> object | None:
        if uuid not in self._handles:
            try:
                if not self._handles:
                    pynvml.nvmlInit()
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            except pynvml.NVMLError:
                return None
        return self._handles[uuid]


def _name(uuid: str, handle: object) -> str:
    """Unique on a machine, since it labels the device's metrics."""
    index = None if uuid.startswith("MIG-") else _ask(pynvml.nvmlDeviceGetIndex, handle)
    place = uuid[:12] if index is None else f"GPU {index}"
    model = _ask(pynvml.nvmlDeviceGetName, handle) or ""
    return f"{place} {model.removeprefix('NVIDIA ')}".strip()


def _ask(query: Callable[[object], Any], handle: object) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None
