"""Run folders: one for each deployment on this machine, holding its record, logs and sockets."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import (
    RECORD_VERSION,
    DeploymentRecord,
    Holder,
    WorkerRecord,
    held_record,
    open_files,
    read_record,
    runs_folder,
)
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot, Speculation, Target
from spectre_runtime.tuning import Tuning

TUNING_FILE = "tuning.json"  # what the target was started with
CLAIM_FILE = "supervisor.claim"
KEPT_ENDED_RUNS = 8
IPC_PATH_LIMIT = 107
LONGEST_SOCKET_NAME = 20


@dataclass(frozen=True)
class Run:
    folder: Path
    record: DeploymentRecord
    holder: Holder = "supervisor"

    @property
    def front(self) -> WorkerRecord:
        """The worker that names this run: its target, or a drafter that runs alone."""
        return self.record.workers[0]

    def supervisor(self) -> psutil.Process | None:
        """The supervisor, if it still runs.

        It proves itself by holding this run's record or claim file open. A process id alone may
        have been reused, and a start time moves when the clock is set.
        """
        try:
            process = psutil.Process(self.record.supervisor.pid)
        except (psutil.Error, ValueError, OverflowError):
            return None
        held = held_record(process.pid, self.holder)
        if held and held.record.supervisor == self.record.supervisor:
            return process
        claim = os.path.realpath(self.folder / CLAIM_FILE)
        return process if claim in open_files(process.pid) else None

    def outline(self) -> Snapshot | None:
        """The status of a target that does not listen, because it is loading or stopping."""
        if self.record.phase not in ("starting", "stopping"):
            return None
        try:
            tuning = msgspec.json.decode((self.folder / TUNING_FILE).read_bytes(), type=Tuning)
        except (OSError, UnicodeDecodeError, msgspec.DecodeError):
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
    try:
        make_link(name, folder)
        yield
    finally:
        shutil.rmtree(name.parent, ignore_errors=True)


def make_link(name: Path, folder: Path) -> None:
    with suppress(FileExistsError):
        name.parent.mkdir(mode=0o700)
    if name.parent.lstat().st_uid != os.getuid():  # anyone may create it in /tmp
        raise PermissionError(errno.EACCES, "it belongs to another user", str(name.parent))
    name.symlink_to(folder)


def claim_run_folder(folder: Path) -> BinaryIO:
    """Make the folder, private to this user. The run is live while the result stays open."""
    ended = [run for run in all_runs() if run.supervisor() is None]
    first_failure = _first_of_last_failures(ended)
    for run in ended[:-KEPT_ENDED_RUNS]:
        if run is not first_failure:
            shutil.rmtree(run.folder, ignore_errors=True)
    try:
        folder.mkdir(mode=0o700, parents=True)
        return (folder / CLAIM_FILE).open("wb")
    except OSError as error:
        raise SpectreError(
            f"Cannot create {folder}: {error.strerror}. Set SPECTRE_HOME to a writable folder."
        ) from None


def _first_of_last_failures(ended: list[Run]) -> Run | None:
    """In a crash loop the later runs often fail only because of the first."""
    streaks = groupby(ended, lambda run: run.record.failed or run.record.phase != "stopping")
    firsts = [next(runs) for failed, runs in streaks if failed]
    return firsts[-1] if firsts else None


def all_runs() -> list[Run]:
    """Live and ended runs, oldest first."""
    records = {folder: read_record(folder) for folder in runs_folder().glob("*")}
    records |= {run.folder: run.record for run in runs_in_memory("supervisor")}
    return [
        Run(folder, record)
        for folder, record in sorted(records.items())
        if record and record.version == RECORD_VERSION and record.workers
    ]


def runs_in_memory(holder: Holder) -> list[Run]:
    """Those that this user's processes hold, whatever has become of their folders."""
    runs, root = [], runs_folder()
    for process in own_processes():
        if held := held_record(process.pid, holder):
            folder = Path(os.fsdecode(held.folder))
            if os.path.realpath(folder.parent) == os.path.realpath(root):
                runs.append(Run(root / folder.name, held.record, holder))
    return runs


def own_processes() -> list[psutil.Process]:
    processes = psutil.process_iter(["uids"])
    return [p for p in processes if p.info["uids"] and p.info["uids"].real == os.getuid()]


def live_runs() -> list[Run]:
    return [run for run in all_runs() if run.supervisor()]
