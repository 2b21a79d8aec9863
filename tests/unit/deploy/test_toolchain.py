import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from spectre_runtime.deploy.doctor import cuda_toolkit, toolchain
from spectre_runtime.deploy.doctor.checks import examine
from spectre_runtime.deploy.doctor.toolchain import find_toolchain
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.plan import DeploymentPlan
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.errors import SpectreError
from tests.unit.deploy.described import QWEN3_06B, SMOLLM2_135M, gpu_node

VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CC", "CXX", "NVCC_APPEND_FLAGS", "LD_LIBRARY_PATH")


def program(path, output=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def toolkit(folder, release="13.0", runtime="lib64/libcudart.so"):
    program(folder / "bin/nvcc", f"Cuda compilation tools, release {release}, V{release}.1")
    program(folder / runtime)
    return folder


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A compiler on the path, and ninja and nvcc in an environment that was not activated."""
    folders = SimpleNamespace(
        bin=tmp_path / "usr/bin",
        usual=tmp_path / "usr/cuda",
        own_bin=tmp_path / "venv/bin",
        pip=toolkit(tmp_path / "venv/nvidia/cu13", "13.5", "lib/libcudart.so.13"),
    )
    for path in (folders.bin / "c++", folders.bin / "gcc", folders.own_bin / "ninja"):
        program(path)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(folders.bin))
    monkeypatch.setattr(cuda_toolkit, "USUAL_HOME", folders.usual)
    monkeypatch.setattr(cuda_toolkit, "_pip_folders", lambda: [folders.pip])
    monkeypatch.setattr(toolchain, "_own_bin_folders", lambda: [str(folders.own_bin)])
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "include"))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: None)
    program(tmp_path / "include/Python.h")
    return folders


def gpus():
    return replace(gpu_node(2), toolchain=find_toolchain())


def test_workers_find_the_environments_own_tools(machine, plan, tmp_path, monkeypatch):
    driver = program(tmp_path / "driver/libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    node = gpus()
    made = plan(node)
    assert not (tmp_path / "home").exists()
    assert msgspec.json.decode(msgspec.json.encode(made), type=DeploymentPlan) == made
    node.toolchain.prepare()
    node.toolchain.prepare()
    for worker in made.workers:
        environment = worker.command.environment(Secrets())
        home = Path(environment["CUDA_HOME"])
        assert environment["PATH"] == f"{machine.bin}:{machine.own_bin}"
        assert environment["NVCC_APPEND_FLAGS"].startswith("-lineinfo -DCCCL")
        assert (home / "bin/nvcc").samefile(machine.pip / "bin/nvcc")
        assert (home / "lib64/libcudart.so").samefile(machine.pip / "lib/libcudart.so.13")
        assert (home / "lib64/stubs/libcuda.so").samefile(driver)


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_the_users_toolkit_is_kept_even_if_old(machine, plan, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(toolkit(tmp_path / "mine", "11.8")))
    made = plan(gpus())
    assert not {"CUDA_HOME", "NVCC_APPEND_FLAGS"} & set(made.front.command.variables)
    assert f"CUDA 11.8, from {variable}, may be too old" in made.warnings[0]


def test_the_machines_toolkit_comes_before_pips(machine, tmp_path):
    toolkit(machine.usual)
    assert find_toolchain().variables["CUDA_HOME"] == str(machine.usual)
    (machine.bin / "nvcc").symlink_to(toolkit(tmp_path / "opt") / "bin/nvcc")
    assert find_toolchain().variables["CUDA_HOME"] == str(tmp_path / "opt")


def test_a_wrapper_on_the_path_is_not_taken_for_a_toolkit(machine):
    program(machine.bin / "nvcc", "release 13.0")
    toolkit(machine.usual)
    assert find_toolchain().variables["CUDA_HOME"] == str(machine.usual)


def test_an_old_toolkit_gives_way_to_pips_and_serves_if_alone(machine):
    toolkit(machine.usual, "12.0")
    assert find_toolchain().toolkit.folder == machine.pip
    shutil.rmtree(machine.pip)
    assert "too old" in find_toolchain().warnings()[0]


@pytest.mark.parametrize(
    ("remove", "variables", "check", "message"),
    [
        ("venv/nvidia/cu13/bin/nvcc", {}, "nvcc", "set CUDA_HOME"),
        (None, {"CUDA_HOME": "/absent"}, "nvcc", "CUDA_HOME is /absent"),
        ("venv/bin/ninja", {}, "ninja", "pip install ninja"),
        ("usr/bin/c++", {}, "compiler", "apt install g"),
        (None, {"CC": "no-such-cc -O2"}, "compiler", "CC is 'no-such-cc -O2'"),
    ],
)
def test_a_missing_tool_is_named_before_any_model_is_opened(
    machine, plan, model, tmp_path, monkeypatch, remove, variables, check, message
):
    if remove:
        (tmp_path / remove).unlink()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SpectreError, match=message):
        plan(gpus(), "./absent")
    node = replace(gpus(), cuda_version=13000)
    findings = examine(node, UpSettings(target=model(QWEN3_06B)), with_engine=False)
    assert [finding.check for finding in findings if finding.verdict == "failed"] == [check]
    on_cpu = plan(node, SMOLLM2_135M, [SMOLLM2_135M], device="cpu")
    assert "PATH" not in on_cpu.front.command.variables


def test_missing_python_headers_get_a_warning(machine, plan, tmp_path):
    assert plan(gpus()).warnings == ()
    (tmp_path / "include/Python.h").unlink()
    assert "Python.h is missing" in plan(gpus()).warnings[0]


def test_a_kernel_builds_with_the_real_toolkit_from_pip(tmp_path, monkeypatch):
    folder = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
    if not (folder / "bin/nvcc").exists() or not shutil.which("c++"):
        pytest.skip("needs nvcc from pip and a host compiler")
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda_toolkit, "_candidates", lambda path: [(folder, True)])
    tools = find_toolchain()
    tools.prepare()
    (tmp_path / "kernel.cu").write_text(
        "#include <cuda/std/limits>\n"
        "__global__ void fill(float* x) { *x = cuda::std::numeric_limits<float>::max(); }\n"
    )
    build = (
        '"$CUDA_HOME/bin/nvcc" -c kernel.cu -arch=sm_90a -Xcompiler -fPIC && '
        'c++ -shared kernel.o -L"$CUDA_HOME/lib64" -lcudart -o kernel.so'
    )
    environment = os.environ | tools.variables
    subprocess.run(build, shell=True, check=True, cwd=tmp_path, env=environment, timeout=120)
