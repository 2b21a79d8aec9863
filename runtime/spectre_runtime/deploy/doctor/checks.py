"""The checks of `spectre doctor`. Each one that does not pass says what to do."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

import msgspec
import psutil

from spectre_runtime.deploy.models import hub
from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.placement.cpu import memory_warning
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.planning.model_choice import choose_models
from spectre_runtime.deploy.planning.pair import place_pair, read_pair
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.sglang_args.inspection import check_with_sglang
from spectre_runtime.deploy.sglang_args.refusals import check_arguments, check_sglang_version
from spectre_runtime.deploy.supervision.diagnosis import diagnose
from spectre_runtime.deploy.units import GIB, gib
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import runs_folder
from spectre_runtime.worker_spec import SGLANG_VERSION

ENGINE_CHECK = "spectre_runtime.engine.queries.missing_names"
ENGINE_TIMEOUT_S = 300
NEEDED_CUDA = 13000  # SGLang's kernels are built for CUDA 13.0
REINSTALL = f"Run `pip install --force-reinstall --no-deps sglang=={SGLANG_VERSION}`."


class Finding(msgspec.Struct, frozen=True):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    text: str


class EngineReport(msgspec.Struct):
    hooks: list[str]  # the hook targets and other names that SGLang lacks
    torch: str
    cuda: bool


def examine(node: Node, settings: UpSettings, with_engine: bool = True) -> Iterator[Finding]:
    yield _versions()
    if node.assumed:
        yield _assumed_gpus(node)
    else:
        yield from _devices(node)
        yield from _build_tools(node, settings)
        yield _state_folder()
    yield from _arguments(settings)
    with hub.downloads_in(settings.download_dir):
        yield from _models(node, settings)
    if with_engine:
        yield from _parsed_arguments(settings)
        yield from _engine(node)


def _versions() -> Finding:
    try:
        check_sglang_version()
        found = [f"{p} {metadata.version(p)}" for p in ("spectre-cli", "sglang", "torch")]
    except metadata.PackageNotFoundError as error:
        return Finding("versions", "failed", f"{error}. Install spectre again with pip.")
    except SpectreError as error:
        return Finding("versions", "failed", str(error))
    return Finding("versions", "ok", ", ".join([*found, f"Python {platform.python_version()}"]))


def _devices(node: Node) -> Iterator[Finding]:
    yield Finding("cpu", "ok", f"{node.cpu_name}, {len(node.cpus)} cores")
    available = min(psutil.virtual_memory().available, node.memory)
    yield Finding("memory", "ok", f"{gib(available)} available of {gib(node.memory)}")
    if not node.gpus:
        remedy = "If there is one, check `nvidia-smi` and, in a container, `--gpus all`."
        text = f"None is visible ({node.why_no_gpu}), so models run on the CPU. {remedy}"
        yield Finding("gpu", "warning", text)
        return
    for why in node.unusable:
        yield Finding("gpu", "warning", f"{why}.")
    cuda = node.cuda_version or 0
    driver = f"{node.driver}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}"
    if cuda >= NEEDED_CUDA:
        yield Finding("driver", "ok", driver)
    else:
        yield Finding("driver", "failed", f"{driver}. Install a driver for CUDA 13 (580 or later).")
    for number, gpu in enumerate(node.gpus):
        text = f"{gpu.name}, {gib(gpu.free)} free of {gib(gpu.total)}"
        if gpu.free < gpu.total / 2:
            yield Finding(f"gpu {number}", "warning", f"{text}. `nvidia-smi` shows what holds it.")
        else:
            yield Finding(f"gpu {number}", "ok", text)
    if (
        len(node.gpus) > 1
        and os.path.isdir("/dev/shm")
        and shutil.disk_usage("/dev/shm").free < GIB
    ):
        text = "/dev/shm has under 1 GiB, too little for TP. Give the container `--shm-size 16g`."
        yield Finding("shm", "warning", text)


def _assumed_gpus(node: Node) -> Finding:
    text = (
        f"Assumed: {node.assumed}, idle, with {gib(node.gpus[0].free)} free on each. "
        "Run `spectre doctor` on the real node to check its driver and build tools."
    )
    return Finding("gpu", "ok", text)


def _build_tools(node: Node, settings: UpSettings) -> Iterator[Finding]:
    if node.toolchain and settings.device != "cpu":
        for tool in node.toolchain.tools:
            if tool.missing:
                yield Finding(tool.name, "failed", tool.text)
            else:
                yield Finding(tool.name, "warning" if tool.doubtful else "ok", tool.text)


def _arguments(settings: UpSettings) -> Iterator[Finding]:
    for arguments, role in ((settings.target_args, "target"), (settings.draft_args, "drafter")):
        try:
            check_arguments(arguments, role)
        except SpectreError as error:
            yield Finding("arguments", "failed", str(error))


def _parsed_arguments(settings: UpSettings) -> Iterator[Finding]:
    if (settings.target_args or settings.draft_args) and not any(_arguments(settings)):
        try:
            check_with_sglang(settings.target_args, settings.draft_args)
            yield Finding("arguments", "ok", "SGLang's parser accepts them")
        except SpectreError as error:
            yield Finding("arguments", "failed", str(error))


def _state_folder() -> Finding:
    folder = runs_folder()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK):
        return Finding("state", "ok", str(folder))
    return Finding("state", "failed", f"Cannot write {folder}. Set SPECTRE_HOME to another folder.")


def _models(node: Node, settings: UpSettings) -> Iterator[Finding]:
    try:
        settings, no_drafter = choose_models(settings, node)
    except SpectreError as error:
        yield Finding("model", "failed", str(error))
        return
    yield from (Finding("model", "warning", text) for text in no_drafter)
    usable = True
    for name in (settings.target, *settings.draft):
        try:
            model = open_model(name)
            missing = sum(model.to_download.values())
            if missing and not node.assumed:
                hub.check_room(model.name, model.folder, missing)
            where = f"{gib(missing)} to download" if missing else f"in {model.folder}"
            yield Finding("model", "ok", f"{model.name}, {where}")
        except SpectreError as error:
            usable = False
            yield Finding("model", "failed", str(error))
    if usable:
        try:
            models, _ = read_pair(settings)
            places = place_pair(node, settings, models)
            for model, place in zip(models, places, strict=True):
                yield Finding("placement", "ok", f"{model.name} on {place.describe()}")
                if place.caution:
                    yield Finding("placement", "warning", place.caution)
            if warning := memory_warning(places):
                yield Finding("placement", "warning", warning)
        except SpectreError as error:
            yield Finding("placement", "failed", str(error))


def _engine(node: Node) -> Iterator[Finding]:
    """In a process of its own, since a broken torch or SGLang can crash on import."""
    command = [sys.executable, "-P", "-m", ENGINE_CHECK]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=ENGINE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        text = f"SGLang took over {ENGINE_TIMEOUT_S} s to import. Check the disk and `nvidia-smi`."
        yield Finding("hooks", "failed", text)
        return
    try:
        last_line = done.stdout.strip().rpartition("\n")[2]
        yield from judge_engine(msgspec.json.decode(last_line, type=EngineReport), node)
    except msgspec.DecodeError:
        cause, _ = diagnose(done.stderr.splitlines(), done.returncode)
        yield Finding("hooks", "failed", f"SGLang does not import: {cause}. {REINSTALL}")


def judge_engine(report: EngineReport, node: Node) -> Iterator[Finding]:
    if report.hooks:
        yield Finding("hooks", "failed", "\n".join(["SGLang lacks:", *report.hooks, REINSTALL]))
    else:
        yield Finding("hooks", "ok", "SGLang has every name that spectre uses")
    if node.gpus and not node.assumed and not report.cuda:
        text = f"torch {report.torch} cannot use the GPU. Install its CUDA build; check the driver."
        yield Finding("torch", "failed", text)
