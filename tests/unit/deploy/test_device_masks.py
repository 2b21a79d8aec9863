from types import SimpleNamespace

import pynvml
import pytest

from spectre_runtime.deploy.doctor.checks import EngineReport, examine, judge_engine
from spectre_runtime.deploy.doctor.toolchain import Toolchain
from spectre_runtime.deploy.placement import node as node_module
from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.units import GIB
from spectre_runtime.errors import SpectreError
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, gpu_node, node

WHOLE = ["GPU-a0", "GPU-b1", "GPU-b2", "GPU-c3"]
SLICES = ["MIG-d0", "MIG-e1"]
HANDLES = [*WHOLE, "GPU-parent"]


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
        "DeviceGetHandleByIndex": HANDLES.__getitem__,
        "DeviceGetMigMode": mig_mode,
        "DeviceGetMaxMigDeviceCount": lambda handle: 7,
        "DeviceGetMigDeviceHandleByIndex": mig_instance,
        "DeviceGetUUID": lambda handle: handle,
        "DeviceGetCudaComputeCapability": lambda handle: (9, 0),
        "DeviceGetPciInfo": lambda handle: SimpleNamespace(
            domain=0, bus=HANDLES.index(handle), device=0
        ),
        "DeviceGetName": lambda handle: "Described",
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 * GIB, free=79 * GIB),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.setattr(node_module, "find_toolchain", lambda: Toolchain(()))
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


def mask(worker):
    return worker.command.variables["CUDA_VISIBLE_DEVICES"]


def test_the_plan_follows_the_mask_and_names_a_lone_gpu_by_its_uuid(nvml, monkeypatch, plan):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-b2")
    workers = plan(this_node(), tp=1).workers
    assert [mask(worker) for worker in workers] == ["GPU-c3", "GPU-b2"]
    assert workers[0].placement.describe().startswith("GPU 3 ")
    assert workers[0].placement.gpus[0].capability == 90


def test_ranks_get_numbers_which_sglangs_all_reduce_can_read(nvml, plan):
    target = plan(this_node(), target_gpus=(2, 3)).front
    assert mask(target) == "2,3"
    assert "--disable-custom-all-reduce" not in target.command.argv


def refuse_second_gpu(monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return HANDLES[index]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)


def reverse_the_bus(monkeypatch):
    def address(handle):
        return SimpleNamespace(domain=0, bus=9 - HANDLES.index(handle), device=0)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetPciInfo", address)


def leave_mig_empty(monkeypatch, handle="GPU-b1"):
    def no_instance(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda h: [int(h == handle)] * 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", no_instance)


@pytest.mark.parametrize("renumber", [refuse_second_gpu, reverse_the_bus, leave_mig_empty])
def test_ranks_get_uuids_where_cuda_numbers_them_differently(nvml, monkeypatch, plan, renumber):
    renumber(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b2,GPU-c3")
    target = plan(this_node(), tp=2).front
    assert mask(target) == "GPU-b2,GPU-c3"
    assert "--disable-custom-all-reduce" in target.command.argv


def test_a_gpu_in_mig_mode_with_no_instance_is_passed_over(nvml, monkeypatch, plan, model):
    leave_mig_empty(monkeypatch, "GPU-a0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    made = plan(this_node())
    assert [mask(worker) for worker in made.workers] == ["GPU-b1", "GPU-b1"]
    assert "GPU 0 is in MIG mode with no instance" in made.warnings[0]
    findings = examine(this_node(), UpSettings(target=model(QWEN3_06B)), with_engine=False)
    assert any(f.verdict == "warning" and "-i 0 -mig 0" in f.text for f in findings)


def test_when_it_is_the_only_gpu_the_error_says_why(nvml, monkeypatch, plan):
    leave_mig_empty(monkeypatch, "GPU-a0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(
        SpectreError, match="none is visible: GPU 0 is in MIG mode with no instance"
    ):
        plan(this_node(), device="cuda")


@pytest.mark.parametrize("function", ["GetHandleByIndex", "GetMemoryInfo"])
def test_a_gpu_that_fails_is_the_only_one_skipped(nvml, monkeypatch, function):
    working = getattr(pynvml, f"nvmlDevice{function}")

    def failing(gpu):
        if gpu in (1, "GPU-b1"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return working(gpu)

    monkeypatch.setattr(pynvml, f"nvmlDevice{function}", failing)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    assert ([gpu.uuid for gpu in this_node().gpus], this_node().unusable) == (WHOLE[::2], ())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert [gpu.uuid for gpu in this_node().gpus] == WHOLE[::2]
    assert this_node().unusable == ("GPU 1 fails: Unknown Error",)


def test_a_gpu_in_exclusive_mode_gets_one_server(nvml, monkeypatch, plan, tmp_path):
    exclusive = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", lambda handle: exclusive)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert [mask(worker) for worker in plan(this_node()).workers] == WHOLE[:2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert len(plan(this_node(), drafts=(), no_draft=True).workers) == 1
    with pytest.raises(SpectreError, match="exclusive mode"):
        plan(this_node())
    (tmp_path / "control").touch()  # MPS lets servers share it
    assert len(plan(this_node()).workers) == 2


def test_a_gpu_that_admits_no_process_is_passed_over(nvml, monkeypatch):
    modes = {"GPU-a0": pynvml.NVML_COMPUTEMODE_PROHIBITED}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", lambda handle: modes.get(handle, 0))
    assert [gpu.uuid for gpu in this_node().gpus] == WHOLE[1:] + SLICES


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
