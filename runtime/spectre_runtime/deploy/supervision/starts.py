"""Starts that `spectre down` must find while they plan or download, and have no run folder yet."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psutil

from spectre_runtime.deploy.planning.ports import http_url
from spectre_runtime.deploy.settings import DrafterSettings, UpSettings
from spectre_runtime.deploy.supervision.runs import CLAIM_FILE, Run, own_processes, runs_in_memory
from spectre_runtime.telemetry.record import (
    DeploymentRecord,
    MemoryCopy,
    Process,
    Role,
    WorkerRecord,
    held_record,
    open_files,
    runs_folder,
)

ANNOUNCE_TIMEOUT_S = 20  # for Python to start and read the settings, on a busy machine
_START = re.compile(r"(^|[ /])spectre(_cli(/__main__\.py)?)? (up|drafter)\b")


@contextmanager
def announced(settings: UpSettings | DrafterSettings) -> Iterator[None]:
    role: Role = "target" if isinstance(settings, UpSettings) else "drafter"
    model = settings.target if isinstance(settings, UpSettings) else settings.model
    url = http_url(settings.host, settings.port)
    record = DeploymentRecord(
        phase="starting",
        supervisor=Process(os.getpid(), psutil.Process().create_time()),
        workers=[WorkerRecord(name=role, role=role, model=model, url=url)],
    )
    with closing(MemoryCopy("start")) as copy:
        copy.write(runs_folder() / "start", record)
        yield


def pending_starts() -> list[Run]:
    return runs_in_memory("start")


def await_announcements() -> list[int]:
    """Wait for commands that were typed a moment ago. Returns the ids of those still silent.

    A command line only makes us wait. It never gets a process signalled.
    """
    deadline = time.monotonic() + ANNOUNCE_TIMEOUT_S
    silent = own_processes()
    while (silent := list(filter(_will_announce, silent))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process.pid for process in silent]


def _will_announce(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        if time.time() - process.create_time() < 2 * ANNOUNCE_TIMEOUT_S:
            return _is_start(process) and not _can_be_found(process.pid)
    return False


def _can_be_found(pid: int) -> bool:
    has_run_folder = any(path.endswith(CLAIM_FILE) for path in open_files(pid))
    return has_run_folder or held_record(pid, "start") is not None


def _is_start(process: psutil.Process) -> bool:
    line = " ".join(process.cmdline())
    in_python = os.path.basename(process.exe()).startswith("python")  # not a shell around it
    return in_python and bool(_START.search(line)) and "--dry-run" not in line
