"""The drafters on this machine, found without a URL or a key."""

import time
from concurrent.futures import ThreadPoolExecutor

from spectre_runtime.deploy.supervision.runs import Run
from spectre_runtime.link.transport.control import ask, listening_names
from spectre_runtime.telemetry.drafter.report import DrafterReport, own_home, read_report
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot
from spectre_runtime.telemetry.record import WorkerRecord

MOST_AT_ONCE = 32  # each frozen process takes a question's whole deadline


def local_reports() -> list[DrafterReport]:
    """Of this user's drafters, under any SPECTRE_HOME."""
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        reports = map(read_report, pool.map(ask, listening_names("drafter")))
        return sorted(filter(None, reports), key=lambda report: report.snapshot.url or "")


def borrowed_drafters(any_home: bool = False) -> list[DrafterSnapshot]:
    """As with runs, a command picks by itself only among those of its own SPECTRE_HOME."""
    chosen = (report for report in local_reports() if any_home or report.home == own_home())
    return [report.snapshot for report in chosen if report.snapshot.borrowed]


def drafter_outline(run: Run, worker: WorkerRecord) -> DrafterSnapshot | None:
    """The status of a drafter that does not listen, because it is loading or stopping."""
    if run.record.phase not in ("starting", "stopping"):
        return None
    return DrafterSnapshot(
        state=run.record.phase,
        time=time.time(),
        model=worker.model,
        url=worker.url,
        pid=worker.pid,
        link=worker.endpoint,
    )
