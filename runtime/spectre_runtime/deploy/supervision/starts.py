"""Starts that `spectre down` must find while they plan or download, and have no run folder yet."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psutil

from spectre_runtime.deploy.planning.ports import http_url
from spectre_runtime.deploy.settings import DrafterSettings, UpSettings
from spectre_runtime.deploy.supervision.runs import PENDING, new_record, own_processes
from spectre_runtime.telemetry.record import (
    MemoryCopy,
    Role,
    WorkerRecord,
    held_records,
    runs_folder,
)

ANNOUNCE_TIMEOUT_S = 20  # for Python to start and read the settings, on a busy machine
_START = re.compile(r"(^|[ /])spectre(_cli(/__main__\.py)?)? (up|drafter)\b")


@contextmanager
def announced(settings: UpSettings | DrafterSettings) -> Iterator[None]:
    role: Role = "target" if isinstance(settings, UpSettings) else "drafter"
    model = settings.target if isinstance(settings, UpSettings) else settings.model
    url = http_url(settings.host, settings.port)
    with closing(MemoryCopy(runs_folder() / PENDING)) as copy:
        copy.write(new_record([WorkerRecord(name=role, role=role, model=model, url=url)]))
        yield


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
        line = " ".join(process.cmdline())
        if _START.search(line) and "--dry-run" not in line:
            is_new = time.time() - process.create_time() < 2 * ANNOUNCE_TIMEOUT_S
            in_python = os.path.basename(process.exe()).startswith("python")  # not its shell
            return is_new and in_python and not held_records(process.pid)
    return False
