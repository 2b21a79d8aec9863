"""The build tools of a GPU worker. SGLang, FlashInfer and Triton compile kernels as they run."""

import os
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from spectre_runtime.deploy.doctor.cuda_toolkit import CudaToolkit, find_toolkit
from spectre_runtime.errors import SpectreError

_INSTALL_COMPILER = "Install one, as with `apt install g++`"


@dataclass(frozen=True)
class Tool:
    name: str
    text: str  # where it is; or what is wrong, and the remedy
    missing: bool = False
    doubtful: bool = False  # the start may fail


@dataclass(frozen=True)
class Toolchain:
    tools: tuple[Tool, ...]
    variables: dict[str, str] = field(default_factory=dict)  # with which a worker finds them
    toolkit: CudaToolkit | None = None

    def require(self) -> None:
        if missing := [f"  {tool.text}" for tool in self.tools if tool.missing]:
            heading = "SGLang compiles GPU kernels as it starts, and a build tool is missing."
            raise SpectreError("\n".join([heading, *missing]))

    def warnings(self) -> list[str]:
        return [tool.text for tool in self.tools if tool.doubtful]

    def prepare(self) -> None:
        """Call before a worker starts. A dry run does not, and so writes nothing."""
        if self.toolkit:
            self.toolkit.prepare()


def find_toolchain() -> Toolchain:
    path = _worker_path()
    variables = {"PATH": path}
    try:
        toolkit = find_toolkit(path)
        variables |= toolkit.variables()
        doubt = toolkit.doubt()
        nvcc = Tool("nvcc", doubt or toolkit.describe(), doubtful=bool(doubt))
    except SpectreError as error:
        toolkit, nvcc = None, Tool("nvcc", str(error), missing=True)
    return Toolchain((nvcc, _ninja(path), _host_compiler(path), *_headers()), variables, toolkit)


def _worker_path() -> str:
    """An environment that was not activated has its ninja off the path. The user's comes first."""
    inherited = (os.environ.get("PATH") or os.defpath).split(os.pathsep)
    return os.pathsep.join(dict.fromkeys([*inherited, *_own_bin_folders()]))


def _own_bin_folders() -> list[str]:
    return [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]


def _ninja(path: str) -> Tool:
    if found := shutil.which("ninja", path=path):
        return Tool("ninja", found)
    return Tool("ninja", "ninja is not on PATH. Run `pip install ninja`.", missing=True)


def _host_compiler(path: str) -> Tool:
    """Kernels are linked with CXX, Triton's launchers are built with CC, and nvcc runs gcc."""
    found = []
    for variable, usual in (("CXX", "c++"), ("CC", "gcc")):
        own = os.environ.get(variable)
        if where := shutil.which(_program(own) if own else usual, path=path):
            found.append(where)
        elif own:
            text = f"{variable} is {own!r}, which is no program. Correct or unset it."
            return Tool("compiler", text, missing=True)
        else:
            text = f"There is no C++ compiler: {usual} is not on PATH. {_INSTALL_COMPILER}."
            return Tool("compiler", text, missing=True)
    return Tool("compiler", ", ".join(found))


def _program(command: str) -> str:
    """The first word of a setting such as `ccache g++`."""
    try:
        return shlex.split(command)[0]
    except (ValueError, IndexError):
        return command


def _headers() -> list[Tool]:
    """Only a doubt, since Triton may have cached what it builds with them."""
    # Debian's own Python names a folder under /usr/local, and keeps its headers elsewhere.
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    if any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return []
    package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
    text = f"Python.h is missing, and Triton needs it. Install it, as with `apt install {package}`."
    return [Tool("headers", text, doubtful=True)]
