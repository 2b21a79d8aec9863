"""Cores are read for real. NVML is a stand-in here, since CI has no GPU."""

import os
import threading
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from spectre_runtime.telemetry import device_load as devices
from spectre_runtime.telemetry.device_load import DeviceSampler, name_cores
from spectre_runtime.telemetry.record import Process, WorkerRecord
from spectre_runtime.telemetry.snapshot import DeviceLoad


def worker(role, **placement):
    return WorkerRecord(name=role, role=role, model="m", url="u", **placement)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(devices, "WAIT_S", 20)


@pytest.fixture
def nvml(monkeypatch):
    def whole_gpus_only(answer):
        def query(handle):
            if handle.startswith("MIG-"):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return query

    for name, query in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetName": lambda _: "NVIDIA H200",
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=3, total=4),
        "nvmlDeviceGetIndex": whole_gpus_only(2),
        "nvmlDeviceGetUtilizationRates": whole_gpus_only(SimpleNamespace(gpu=80)),
        "nvmlDeviceGetPowerUsage": whole_gpus_only(450_000),
    }.items():
        monkeypatch.setattr(pynvml, name, query)


def test_a_shared_gpu_is_one_device_and_a_mig_slice_has_memory_alone(nvml):
    workers = [worker("target", gpus=["GPU-a"]), worker("drafter", gpus=["GPU-a", "MIG-b"])]
    whole, part = DeviceSampler().sample(workers)
    assert (whole.name, whole.roles) == ("GPU 2 H200", ["target", "drafter"])
    assert (whole.load, whole.memory_used, whole.power_w) == (0.8, 3, 450)
    assert (part.name, part.load, part.memory_used, part.power_w) == ("MIG-b H200", None, 3, None)


def test_without_nvml_values_are_unknown(monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    found = DeviceSampler().sample([worker("target", gpus=["GPU-a"])])
    assert found == [DeviceLoad(kind="gpu", name="GPU-a", roles=["target"])]


def test_a_hung_gpu_holds_nobody_up_and_is_asked_once(nvml, monkeypatch):
    asked, released = [], threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: asked.append(1) or released.wait(20))
    monkeypatch.setattr(devices, "WAIT_S", 0.01)
    sampler = DeviceSampler()
    loads = [sampler.sample([worker("target", gpus=["GPU-a"])])[0].load for _ in range(3)]
    released.set()
    assert loads == [None] * 3 and len(asked) <= 1


def test_a_busy_core_and_a_process_are_read_and_cached():
    allowed = os.sched_getaffinity(0)
    core = min(allowed)
    workers = [worker("target", cpus=[core], process=Process(os.getpid(), 0.0))]
    os.sched_setaffinity(0, {core})
    try:
        sampler, until = DeviceSampler(), time.monotonic() + 0.1
        while time.monotonic() < until:
            pass
        found = sampler.sample(workers)
    finally:
        os.sched_setaffinity(0, allowed)
    assert found[0].name == f"core {core}" and found[0].load > 0.5
    assert found[0].memory_used > psutil.Process().memory_info().rss / 2
    assert sampler.sample(workers) is found


def test_cores_are_named_in_runs():
    assert name_cores([7, 0, 1, 2, 9, 10]) == "cores 0-2,7,9-10"
