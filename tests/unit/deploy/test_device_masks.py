from types import SimpleNamespace

import pynvml
import pytest

from spectre_runtime.deploy.checks import EngineReport, examine, judge_engine
from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.units import GIB
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, gpu_node, node

WHOLE = ["GPU-a0", "GPU-b1", "GPU-b2", "GPU-c3"]
SLICES = ["MIG-d0", "MIG-e1"]


@pytest.fixture
def nvml(monkeypatch):
    """A driver with four whole GPUs, and a fifth that is cut in two. A handle is its UUID."""

    def mig_mode(handle):
        if handle in WHOLE:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [1, 1]

    def mig_instance(handle, slot):
        if slot >= len(SLICES):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return SLICES[slot]

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "570.1",
        "SystemGetCudaDriverVersion": lambda: 12080,
        "DeviceGetCount": lambda: 5,
        "DeviceGetHandleByIndex": [*WHOLE, "GPU-parent"].__getitem__,
        "DeviceGetMigMode": mig_mode,
        "DeviceGetMaxMigDeviceCount": lambda handle: 7,
        "DeviceGetMigDeviceHandleByIndex": mig_instance,
        "DeviceGetUUID": lambda handle: handle,
        "DeviceGetName": lambda handle: "Described",
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 * GIB, free=79 * GIB),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("mask", "uuids"),
    [
        (None, WHOLE + SLICES),
        ("2,3", ["GPU-b2", "GPU-c3"]),
        ("3, 0", ["GPU-c3", "GPU-a0"]),
        ("GPU-c3,GPU-a", ["GPU-c3", "GPU-a0"]),
        ("GPU-b", []),
        ("MIG-e1", ["MIG-e1"]),
        ("", []),
        ("-1", []),
        ("0,9,1", ["GPU-a0"]),
        ("1,1", []),
    ],
)
def test_the_node_follows_the_mask(nvml, monkeypatch, mask, uuids):
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [gpu.uuid for gpu in this_node().gpus] == uuids


def test_the_plan_follows_the_mask(nvml, monkeypatch, plan):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c3,GPU-b2")
    workers = plan(this_node()).workers
    assert [worker.command.variables["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["3", "2"]


def failures(findings):
    return {finding.check: finding.text for finding in findings if finding.verdict == "failed"}


def test_doctor_names_an_old_driver_and_nothing_else(nvml, model):
    settings = UpSettings(target=model(QWEN3_32B), draft=(model(QWEN3_06B),))
    failed = failures(examine(this_node(), settings, with_engine=False))
    assert list(failed) == ["driver"]
    assert "12.8" in failed["driver"]


def test_doctor_names_a_missing_model_and_a_pair_that_does_not_fit(model):
    assert list(failures(examine(node(), UpSettings(target="./absent"), False))) == ["model"]
    assert list(failures(examine(node(), UpSettings(target=model(QWEN3_32B)), False))) == [
        "placement"
    ]


def test_doctor_names_missing_hooks_and_a_torch_without_cuda():
    failed = failures(judge_engine(EngineReport(["a.b"], "2.14.1+cpu", cuda=False), gpu_node(1)))
    assert "a.b" in failed["hooks"]
    assert "2.14.1+cpu" in failed["torch"]
