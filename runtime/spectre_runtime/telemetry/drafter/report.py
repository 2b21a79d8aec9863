"""What a drafter's scheduler reports, and what is added to it outside, where no step waits."""

import os
from pathlib import Path

import msgspec

from spectre_runtime.telemetry.device_load import DeviceSampler
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot
from spectre_runtime.telemetry.record import Process, WorkerRecord, read_record
from spectre_runtime.telemetry.snapshot import RECENT_EVENTS


class DrafterReport(msgspec.Struct, frozen=True):
    snapshot: DrafterSnapshot
    run_dir: str | None  # None without a supervisor
    units: tuple[str, ...]  # its cores or GPUs, as the link names them
    home: str = ""  # its SPECTRE_HOME, if that is set


def own_home() -> str:
    home = os.environ.get("SPECTRE_HOME", "")
    path = os.path.realpath(os.path.expanduser(home))
    return os.fsencode(path).decode(errors="replace") if home else ""


def read_report(data: bytes | None) -> DrafterReport | None:
    try:
        return msgspec.json.decode(data, type=DrafterReport) if data else None
    except msgspec.DecodeError:
        return None


def completed(report: DrafterReport, sampler: DeviceSampler | None = None) -> DrafterSnapshot:
    """With the supervisor's view, if there is one, and with the devices."""
    snapshot = report.snapshot
    record = read_record(Path(report.run_dir)) if report.run_dir else None
    if record:
        runs_alone = len(record.workers) == 1  # or its phase and events are mostly the target's
        if record.phase == "stopping" or (runs_alone and record.phase != "ready"):
            snapshot.state = record.phase
        if runs_alone:
            events = sorted([*snapshot.events, *record.events], key=lambda event: event.time)
            snapshot.events = events[-RECENT_EVENTS:]
    if sampler:
        supervised = [w for w in record.workers if w.url == snapshot.url] if record else []
        snapshot.devices = sampler.sample(supervised or [_as_worker(report)])
    return snapshot


def _as_worker(report: DrafterReport) -> WorkerRecord:
    snapshot = report.snapshot
    cores = [unit for unit in report.units if unit.startswith("cpu")]
    return WorkerRecord(
        name="drafter",
        role="drafter",
        model=snapshot.model,
        url=snapshot.url or "",
        process=Process(snapshot.pid, snapshot.started or 0.0) if snapshot.pid else None,
        cpus=[int(core.removeprefix("cpu")) for core in cores],
        gpus=[] if cores else [f"GPU-{uuid}" for uuid in report.units],  # NVML's spelling
    )
