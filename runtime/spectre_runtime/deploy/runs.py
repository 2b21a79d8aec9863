"""Run folders: one for each deployment on this machine, holding its record, logs and sockets."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import platformdirs
import psutil

from spectre_runtime.control.tuning import Tuning
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import (
    RECORD_VERSION,
    DeploymentRecord,
    WorkerRecord,
    read_record,
)
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot, Speculation, Target

TUNING_FILE = "tuning.json"  # what the target was started with
CLAIM_FILE = "supervisor.claim"
KEPT_ENDED_RUNS = 8
IPC_PATH_LIMIT = 107
LONGEST_SOCKET_NAME = 20


@dataclass(frozen=True)
class Run:
    folder: Path
    record: DeploymentRecord

    @property
    def front(self) -> WorkerRecord:
        """The worker that names this run: its target, or a drafter that runs alone."""
        return self.record.workers[0]

    def supervisor(self) -> psutil.Process | None:
        """The supervisor, if it still runs.

        It proves itself by holding the claim file open. A process id alone may have been reused,
        and a start time moves when the clock is set.
        """
        claim = str((self.folder / CLAIM_FILE).resolve())
        try:
            process = psutil.Process(self.record.supervisor.pid)
            return process if any(file.path == claim for file in process.open_files()) else None
        except (psutil.Error, ValueError):
            return None

    def outline(self) -> Snapshot | None:
        """The status of a target that does not listen, because it is loading or stopping."""
        if self.record.phase == "ready":
            return None
        try:
            tuning = msgspec.json.decode((self.folder / TUNING_FILE).read_bytes(), type=Tuning)
        except (OSError, msgspec.DecodeError):
            return None
        target, *drafters = self.record.workers
        return Snapshot(
            state=self.record.phase,
            time=time.time(),
            target=Target(model=target.model, url=target.url, pid=_pid(target)),
            drafters=[
                Drafter(model=d.model, url=d.url, pid=_pid(d), endpoint=d.endpoint or "")
                for d in drafters
            ],
            speculation=Speculation(mode=tuning.mode, gamma=tuning.gamma),
        )


def _pid(worker: WorkerRecord) -> int | None:
    return worker.process.pid if worker.process else None


def runs_folder() -> Path:
    home = os.environ.get("SPECTRE_HOME")
    root = Path(os.path.expanduser(home)) if home else platformdirs.user_state_path("spectre")
    return root.absolute() / "runs"


def new_run_folder() -> Path:
    """Name a folder without making it. Names sort by age."""
    return runs_folder() / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}"


def short_name(folder: Path) -> Path:
    """The path by which workers know a run folder. It must fit in a socket's address and a URL."""
    path = os.fsencode(folder)
    if len(path) + LONGEST_SOCKET_NAME < IPC_PATH_LIMIT and not set(path) & set(b"?#"):
        return folder
    return Path("/tmp") / f"spectre-{os.urandom(6).hex()}" / "run"


@contextmanager
def linked(name: Path, folder: Path) -> Iterator[None]:
    """Make `name` lead to the run folder for a while, if it does not already."""
    if name == folder:
        yield
        return
    name.parent.mkdir(mode=0o700)
    try:
        name.symlink_to(folder)
        yield
    finally:
        shutil.rmtree(name.parent, ignore_errors=True)


def claim_run_folder(folder: Path) -> BinaryIO:
    """Make the folder, private to this user. The run is live while the result stays open."""
    try:
        folder.mkdir(mode=0o700, parents=True)
        claim = (folder / CLAIM_FILE).open("wb")
    except OSError as error:
        raise SpectreError(
            f"Cannot create {folder}: {error.strerror}. Set SPECTRE_HOME to a writable folder."
        ) from None
    ended = [run for run in all_runs() if run.supervisor() is None]
    for run in ended[:-KEPT_ENDED_RUNS]:
        shutil.rmtree(run.folder, ignore_errors=True)
    return claim


def all_runs() -> list[Run]:
    """Live and ended runs, oldest first."""
    records = ((folder, read_record(folder)) for folder in sorted(runs_folder().glob("*")))
    return [
        Run(folder, record)
        for folder, record in records
        if record and record.version == RECORD_VERSION and record.workers
    ]


def live_runs() -> list[Run]:
    return [run for run in all_runs() if run.supervisor()]
