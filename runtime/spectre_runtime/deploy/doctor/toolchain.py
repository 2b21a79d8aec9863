"""The build tools of a GPU worker. SGLang, FlashInfer and Triton compile kernels as they run."""

import os
import shlex
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from spectre_runtime.deploy.doctor.cuda_toolkit import CudaToolkit, find_toolkit
from spectre_runtime.errors import SpectreError


class Finding(msgspec.Struct, frozen=True):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    text: str  # what was found; or what is wrong, and the remedy


@dataclass(frozen=True)
class Toolchain:
    tools: tuple[Finding, ...]
    variables: dict[str, str] = field(default_factory=dict)  # with which a worker finds them
    toolkit: CudaToolkit | None = None

    def require(self) -> None:
        if missing := [f"  {tool.text}" for tool in self.tools if tool.verdict == "failed"]:
            heading = "SGLang compiles GPU kernels as it starts, and a build tool is missing."
            raise SpectreError("\n".join([heading, *missing]))

    def warnings(self) -> list[str]:
        return [tool.text for tool in self.tools if tool.verdict == "warning"]

    def prepare(self) -> None:
        """Call before a worker starts. A dry run does not, and so writes nothing."""
        if self.toolkit:
            self.toolkit.prepare()


def find_toolchain() -> Toolchain:
    # An environment that was not activated has its ninja off the path. The user's comes first.
    inherited = (os.environ.get("PATH") or os.defpath).split(os.pathsep)
    path = os.pathsep.join(dict.fromkeys([*inherited, *_own_bin_folders()]))
    variables = {"PATH": path}
    try:
        toolkit = find_toolkit(path)
        variables |= toolkit.variables()
        warning = toolkit.warning()
        nvcc = Finding("nvcc", "warning" if warning else "ok", warning or toolkit.describe())
    except SpectreError as error:
        toolkit, nvcc = None, Finding("nvcc", "failed", str(error))
    return Toolchain((nvcc, _ninja(path), _host_compiler(path), *_headers()), variables, toolkit)


def _own_bin_folders() -> list[str]:
    return [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]


def _ninja(path: str) -> Finding:
    if found := shutil.which("ninja", path=path):
        return Finding("ninja", "ok", found)
    return Finding("ninja", "failed", "ninja is not on PATH. Run `pip install ninja`.")


def _host_compiler(path: str) -> Finding:
    """Kernels are linked with CXX, Triton's launchers are built with CC, and nvcc runs gcc."""
    found = []
    for variable, usual in (("CXX", "c++"), ("CC", "gcc")):
        text = f"There is no C++ compiler: {usual} is not on PATH. Try `apt install g++`."
        if program := os.environ.get(variable, ""):
            text = f"{variable} is {program!r}, which is no program. Correct or unset it."
            with suppress(ValueError, IndexError):
                program = shlex.split(program)[0]  # of a setting such as `ccache g++`
        if not (where := shutil.which(program or usual, path=path)):
            return Finding("compiler", "failed", text)
        found.append(where)
    return Finding("compiler", "ok", ", ".join(found))


def _headers() -> list[Finding]:
    """Only a warning, since Triton may have cached what it builds with them."""
    # Debian's own Python names a folder under /usr/local, and keeps its headers elsewhere.
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    if any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return []
    package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
    text = f"Python.h is missing, and Triton needs it. Install it, as with `apt install {package}`."
    return [Finding("headers", "warning", text)]
