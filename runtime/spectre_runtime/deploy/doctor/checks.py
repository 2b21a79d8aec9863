"""The checks of `spectre doctor`. Each one that does not pass says what to do."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata

import msgspec
import psutil

from spectre_runtime.deploy.doctor.toolchain import Finding
from spectre_runtime.deploy.engine_process import REINSTALL, ask_engine
from spectre_runtime.deploy.models import hub
from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.models.heads import HeadCheckpoint
from spectre_runtime.deploy.placement.cpu import memory_warning
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.planning.model_choice import choose_models
from spectre_runtime.deploy.planning.pair import place_pair, read_pair
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.sglang_args.inspection import check_with_sglang
from spectre_runtime.deploy.sglang_args.refusals import check_arguments, check_sglang_version
from spectre_runtime.deploy.units import GIB, gib
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import runs_folder

ENGINE_CHECK = "spectre_runtime.engine.queries.missing_names"
NEEDED_CUDA = 13000  # SGLang's kernels are built for CUDA 13.0


class EngineReport(msgspec.Struct):
    hooks: list[str]  # the hook targets and other names that SGLang lacks
    torch: str
    cuda: bool


def examine(node: Node, settings: UpSettings, with_engine: bool = True) -> Iterator[Finding]:
    yield from _attempt("versions", _versions)
    if node.assumed:
        yield _assumed_gpus(node)
    else:
        yield from _devices(node)
        if node.toolchain and settings.device != "cpu":
            yield from node.toolchain.tools
        yield _state_folder()
    arguments = (settings.target_args, settings.draft_args)
    refused = [
        *_attempt("arguments", check_arguments, settings.target_args, "target"),
        *_attempt("arguments", check_arguments, settings.draft_args, "drafter"),
    ]
    yield from refused
    with hub.downloads_in(settings.download_dir):
        yield from _attempt("model", _models, node, settings)
    if with_engine:
        if any(arguments) and not refused:
            passed = Finding("arguments", "ok", "SGLang's parser accepts them")
            yield next(_attempt("arguments", check_with_sglang, *arguments), passed)
        yield from _attempt("hooks", _engine, node)


def _attempt(
    check: str, run: Callable[..., Iterator[Finding] | None], *arguments: object
) -> Iterator[Finding]:
    """The findings of `run`. An error that it raises is one more."""
    try:
        yield from run(*arguments) or ()
    except SpectreError as error:
        yield Finding(check, "failed", str(error))


def _versions() -> Iterator[Finding]:
    try:
        check_sglang_version()
        found = [f"{p} {metadata.version(p)}" for p in ("spectre-cli", "sglang", "torch")]
    except metadata.PackageNotFoundError as error:
        raise SpectreError(f"{error}. Install spectre again with pip.") from None
    yield Finding("versions", "ok", ", ".join([*found, f"Python {platform.python_version()}"]))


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


def _state_folder() -> Finding:
    folder = runs_folder()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK):
        return Finding("state", "ok", str(folder))
    return Finding("state", "failed", f"Cannot write {folder}. Set SPECTRE_HOME to another folder.")


def _models(node: Node, settings: UpSettings) -> Iterator[Finding]:
    settings, head, notes = choose_models(settings, node)
    yield from (Finding("model", "warning", text) for text in notes)
    names = (settings.target, *settings.draft)
    findings = [finding for name in names for finding in _attempt("model", _model, node, name)]
    if head:
        findings.append(Finding("head", "ok", f"{head.model.name}, as {head.algorithm}"))
    yield from findings
    if all(finding.verdict == "ok" for finding in findings):
        yield from _attempt("placement", _placement, node, settings, head)


def _model(node: Node, name: str) -> Iterator[Finding]:
    model = open_model(name)
    missing = sum(model.to_download.values())
    if missing and not node.assumed:
        hub.check_room(model.name, model.folder, missing)
    where = f"{gib(missing)} to download" if missing else f"in {model.folder}"
    yield Finding("model", "ok", f"{model.name}, {where}")


def _placement(node: Node, settings: UpSettings, head: HeadCheckpoint | None) -> Iterator[Finding]:
    models, _ = read_pair(settings)
    places = place_pair(node, settings, models, head)
    for model, place in zip(models, places, strict=True):
        yield Finding("placement", "ok", f"{model.name} on {place.describe()}")
        if place.caution:
            yield Finding("placement", "warning", place.caution)
    if warning := memory_warning(places):
        yield Finding("placement", "warning", warning)


def _engine(node: Node) -> Iterator[Finding]:
    return judge_engine(ask_engine(ENGINE_CHECK, None, EngineReport, with_gpus=True), node)


def judge_engine(report: EngineReport, node: Node) -> Iterator[Finding]:
    if report.hooks:
        yield Finding("hooks", "failed", "\n".join(["SGLang lacks:", *report.hooks, REINSTALL]))
    else:
        yield Finding("hooks", "ok", "SGLang has every name that spectre uses")
    if node.gpus and not node.assumed and not report.cuda:
        text = f"torch {report.torch} cannot use the GPU. Install its CUDA build; check the driver."
        yield Finding("torch", "failed", text)
