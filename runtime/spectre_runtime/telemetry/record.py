"""What only the supervisor knows, kept for the target and for commands.

The record is a file in the run folder, and a copy in memory that the supervisor holds open. The
copy stays readable through /proc when the folder is damaged, the disk full or its holder stopped.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import platformdirs

from spectre_runtime.telemetry.snapshot import Event

RECORD_FILE = "deployment.json"
RECORD_VERSION = 1

Phase = Literal["starting", "ready", "degraded", "stopping"]  # degraded: a process is silent
Holder = Literal["supervisor", "start"]  # start: a command that may have no supervisor yet
Role = Literal["target", "drafter"]


class Process(msgspec.Struct, frozen=True):
    pid: int
    started: float  # tells this process from a later one with the same id


class WorkerRecord(msgspec.Struct, kw_only=True):
    name: str  # target, drafter, drafter-2, ...; also names its log
    role: Role
    model: str
    url: str
    endpoint: str | None = None  # a drafter's ZMQ address
    process: Process | None = None
    cpus: list[int] = []
    gpus: list[str] = []  # as NVML UUIDs


class DeploymentRecord(msgspec.Struct, kw_only=True):
    version: int = RECORD_VERSION
    phase: Phase
    supervisor: Process
    setup_key: str | None = None
    workers: list[WorkerRecord] = []
    events: list[Event] = []
    failed: bool = False  # it ended with an error
    cut_requests: int = 0  # that outlasted its drain


class HeldRecord(msgspec.Struct):
    folder: bytes  # a path need not be UTF-8
    record: DeploymentRecord


class MemoryCopy:
    def __init__(self, holder: Holder) -> None:
        self._name = f"spectre-{holder}"
        self._fd = os.memfd_create(self._name)

    def write(self, run_dir: Path, record: DeploymentRecord) -> None:
        with open(os.memfd_create(self._name), "wb", buffering=0) as new:
            new.write(msgspec.json.encode(HeldRecord(os.fsencode(run_dir), record)))
            os.dup2(new.fileno(), self._fd, inheritable=False)  # in one step, for readers

    def close(self) -> None:
        os.close(self._fd)


def runs_folder() -> Path:
    home = os.environ.get("SPECTRE_HOME")
    root = Path(os.path.expanduser(home)) if home else platformdirs.user_state_path("spectre")
    return root.absolute() / "runs"


def roles_of(workers: Iterable[WorkerRecord]) -> list[str]:
    return list(dict.fromkeys(worker.role for worker in workers))


def write_record(run_dir: Path, record: DeploymentRecord) -> None:
    partial = run_dir / f"{RECORD_FILE}.partial"
    partial.write_bytes(msgspec.json.encode(record))
    os.replace(partial, run_dir / RECORD_FILE)


def read_record(run_dir: Path) -> DeploymentRecord | None:
    """The copy in memory comes first, because a full disk leaves the file behind."""
    try:
        stored = msgspec.json.decode((run_dir / RECORD_FILE).read_bytes(), type=DeploymentRecord)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError):
        return None
    held = held_record(stored.supervisor.pid, "supervisor")
    return held.record if held and held.record.supervisor == stored.supervisor else stored


def held_record(pid: int, holder: Holder) -> HeldRecord | None:
    if link := open_files(pid).get(f"/memfd:spectre-{holder}"):
        with suppress(OSError, msgspec.DecodeError):
            held = msgspec.json.decode(Path(link).read_bytes(), type=HeldRecord)
            if held.record.supervisor.pid == pid:  # a child holds it too, until its exec
                return held
    return None


def open_files(pid: int) -> dict[str, str]:
    """By path, the link in /proc to each. Unlike psutil's list, this has deleted files too."""
    files = {}
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                files[os.readlink(link).removesuffix(" (deleted)")] = link
    return files
