"""What only the supervisor knows, kept in the run folder for the target and for commands."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from spectre_runtime.telemetry.snapshot import Event

RECORD_FILE = "deployment.json"
RECORD_VERSION = 1

Phase = Literal["starting", "ready", "stopping"]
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


def roles_of(workers: Iterable[WorkerRecord]) -> list[str]:
    return list(dict.fromkeys(worker.role for worker in workers))


def write_record(run_dir: Path, record: DeploymentRecord) -> None:
    partial = run_dir / f"{RECORD_FILE}.partial"
    partial.write_bytes(msgspec.json.encode(record))
    os.replace(partial, run_dir / RECORD_FILE)


def read_record(run_dir: Path) -> DeploymentRecord | None:
    try:
        return msgspec.json.decode((run_dir / RECORD_FILE).read_bytes(), type=DeploymentRecord)
    except (OSError, msgspec.DecodeError):
        return None
