"""The CUDA toolkit that a worker compiles with: the user's, the machine's, or the one from pip.

SGLang, FlashInfer, DeepGEMM and tvm-ffi all run bin/nvcc under CUDA_HOME. Kernels are then linked
against lib64/libcudart.so there, and some against lib64/stubs/libcuda.so.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import runs_folder

USUAL_HOME = Path("/usr/local/cuda")
OLDEST_RELEASE = (12, 8)  # the first that knows every GPU generation that SGLang builds for
TIMEOUT_S = 20

_REMEDY = "Install the CUDA 13 toolkit and set CUDA_HOME to it"
# pip may pair a newer nvcc with PyTorch's CUDA headers, at which CCCL stops unless it is told.
_ALLOW_OLDER_HEADERS = "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"
_RUNTIME_PATTERNS = ("lib64/libcudart.so", "lib/libcudart.so", "lib/*-linux-gnu/libcudart.so")


@dataclass(frozen=True)
class CudaToolkit:
    folder: Path
    release: tuple[int, int]
    named_by: str | None = None  # the user's variable
    from_pip: bool = False

    @property
    def home(self) -> Path:
        """pip's toolkit has no lib64, so it gets a folder of links. Kernel caches key on it."""
        if not self.from_pip:
            return self.folder
        digest = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:12]
        return runs_folder().parent / "cuda" / digest

    def variables(self) -> dict[str, str]:
        variables = {} if self.named_by else {"CUDA_HOME": str(self.home)}
        if self.from_pip:
            own = os.environ.get("NVCC_APPEND_FLAGS", "")
            variables["NVCC_APPEND_FLAGS"] = f"{own} {_ALLOW_OLDER_HEADERS}".strip()
        return variables

    def describe(self) -> str:
        origin = f", from {self.named_by}" if self.named_by else ", from pip" * self.from_pip
        return f"{self.folder / 'bin/nvcc'}, CUDA {self.release[0]}.{self.release[1]}{origin}"

    def warning(self) -> str | None:
        remedy = f"{_REMEDY}, or unset {self.named_by}" if self.named_by else _REMEDY
        if self.release < OLDEST_RELEASE:
            return f"{self.describe()}, may be too old for SGLang's kernels. {remedy}."
        if not self.from_pip and not any(any(self.folder.glob(p)) for p in _RUNTIME_PATTERNS):
            return f"{self.folder} has no lib64/libcudart.so to link kernels with. {remedy}."
        return None

    def prepare(self) -> None:
        if not self.from_pip:
            return
        links = {name: self.folder / name for name in ("bin", "include", "nvvm")}
        links["lib64/libcudart.so"] = self.folder / "lib/libcudart.so.13"
        if driver := _driver_library():
            links["lib64/stubs/libcuda.so"] = driver
        try:
            for name, target in links.items():
                _link(self.home / name, target)
        except OSError as error:
            raise SpectreError(
                f"Cannot write {self.home}: {error.strerror}. Set SPECTRE_HOME to another folder."
            ) from None


def find_toolkit(path: str) -> CudaToolkit:
    """`path` is the worker's PATH."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if named := os.environ.get(variable):
            if release := _release(Path(named)):
                return CudaToolkit(Path(named), release, named_by=variable)
            raise SpectreError(
                f"{variable} is {named}, which has no bin/nvcc that runs. "
                "Set it to a CUDA toolkit, or unset it."
            )
    found = [
        CudaToolkit(folder, release, from_pip=from_pip)
        for folder, from_pip in _candidates(path)
        if (release := _release(folder))
    ]
    if found:
        return min(found, key=lambda toolkit: bool(toolkit.warning()))  # the first that is sound
    raise SpectreError(
        f"nvcc is not on PATH, in {USUAL_HOME} or in this Python environment. {_REMEDY}, "
        "or run `pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'`."
    )


def _candidates(path: str) -> list[tuple[Path, bool]]:
    """Each folder, and whether pip made it. The nvcc on PATH may be a link or a wrapper script."""
    packaged = [folder for folder in _pip_folders() if (folder / "lib/libcudart.so.13").exists()]
    folders = [USUAL_HOME, *packaged]
    if nvcc := shutil.which("nvcc", path=path):
        folders[:0] = [Path(nvcc).absolute().parent.parent, Path(nvcc).resolve().parent.parent]
    return [(folder, folder in packaged) for folder in dict.fromkeys(folders)]


def _pip_folders() -> list[Path]:
    return [Path(entry, "nvidia/cu13") for entry in sys.path if os.path.isabs(entry)]


def _release(folder: Path) -> tuple[int, int] | None:
    found = re.search(r"release (\d+)\.(\d+)", _output(str(folder / "bin/nvcc"), "--version"))
    return (int(found[1]), int(found[2])) if found else None


def _driver_library() -> Path | None:
    """pip's toolkit has no stub of the driver, so kernels are linked against the driver itself."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    files = [Path(folder, "libcuda.so.1").absolute() for folder in folders]
    listed = _output(shutil.which("ldconfig") or "/sbin/ldconfig", "-p")
    files += map(Path, re.findall(r"libcuda\.so\.1 \(.*64.*\) => (.+)", listed))
    return next((file for file in files if file.exists()), None)


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _link(name: Path, target: Path) -> None:
    """In one step, since another deployment may be compiling through the same link."""
    name.parent.mkdir(parents=True, exist_ok=True)
    fresh = name.with_name(f".{name.name}.{os.urandom(4).hex()}")
    fresh.symlink_to(target)
    fresh.replace(name)
