"""A worker across its restarts: its plan, its log and its current process."""

import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import astuple

from spectre_runtime.client import Client
from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.plan import WorkerPlan
from spectre_runtime.deploy.supervision.backoff import Backoff
from spectre_runtime.deploy.supervision.diagnosis import diagnose, useful_lines
from spectre_runtime.deploy.supervision.liveness_probe import DEFAULT_HANG_TIMEOUT_S, LivenessProbe
from spectre_runtime.deploy.supervision.logs import Log, log_path
from spectre_runtime.deploy.supervision.scratch import with_room_to_start
from spectre_runtime.deploy.supervision.worker import Worker
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.heartbeat import HeartbeatTable
from spectre_runtime.telemetry.record import Process, WorkerRecord
from spectre_runtime.worker_spec import NOTE_PREFIX

_CUT_TIMEOUT_S = 3

# What SGLang logs as it loads, and how progress words it.
_MILESTONES = {"Load weight begin": "loading weights", "graph begin": "capturing CUDA graphs"}


class SupervisedWorker:
    def __init__(
        self,
        plan: WorkerPlan,
        secrets: Secrets,
        run_dir: Path,
        report: Report,
        hang_timeout_s: float = DEFAULT_HANG_TIMEOUT_S,
    ) -> None:
        self.plan = plan
        self.worker: Worker | None = None
        self.liveness: LivenessProbe | None = None
        self.restart_at: float | None = None
        self._hang_timeout_s = hang_timeout_s
        self._heartbeats: HeartbeatTable | None = None
        self._scratch: Path | None = None
        self._secrets = secrets
        self._report = report
        self._backoff = Backoff()
        self._started_at = 0.0
        self._milestones = dict(_MILESTONES)
        self._log = Log(
            log_path(run_dir, plan.name), astuple(secrets), on_cpu=plan.placement.device == "cpu"
        )

    @property
    def has_ended(self) -> bool:
        """Also when one of its processes has: SGLang may then take a minute to exit."""
        if self.liveness and self.liveness.dead_process():
            return True
        return self.worker is not None and self.worker.exit_code is not None

    @property
    def is_serving(self) -> bool:
        if self.worker is None or self.has_ended:
            return False
        return self.worker.has_clients(urlsplit(self.plan.url).port)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started_at

    def start(self) -> None:
        command, self._scratch = with_room_to_start(self.plan.command)
        self._heartbeats = table = HeartbeatTable.create(self._hang_timeout_s)
        self.worker = Worker(command, self._secrets, self._log, self._note_milestone, table)
        self._started_at = time.monotonic()
        self.restart_at = None

    def watch(self, loaded: bool) -> None:
        url, key = self.plan.url, self._secrets.api_key
        self.liveness = LivenessProbe(url, key, self._hang_timeout_s, self._heartbeats, loaded)

    def stop_watching(self) -> None:
        if self.liveness:
            self.liveness.close()
        self.liveness = None

    def stop(self) -> None:
        self.stop_watching()
        if self.worker:
            self.worker.kill()
        if self._heartbeats:
            self._heartbeats.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self.worker = self._heartbeats = self._scratch = None

    def cut_requests(self) -> int:
        """End its requests in flight with an error, and return how many there were."""
        client = Client(self.plan.url, self._secrets.key_for_changes, timeout_s=_CUT_TIMEOUT_S)
        with closing(client), suppress(SpectreError):  # a worker that hangs is only killed
            return client.cut_requests()
        return 0

    def schedule_restart(self, hang: str | None = None) -> str:
        """Stop a dead or hung worker, and say what happened and what will."""
        cause, _, _ = self._post_mortem()
        return self._retry_later(hang or f"ended: {cause}", lived_s=self.age_s)

    def restart(self) -> str:
        try:
            self.start()
        except OSError as error:  # short of memory or processes, perhaps not for long
            self.stop()
            return self._retry_later(f"could not be started: {error.strerror}", lived_s=0)
        self.watch(loaded=False)
        return f"The {self.plan.name} was restarted, and is loading."

    def failure(self, hang: str | None = None) -> SpectreError:
        """Stop a dead or hung worker, and explain it."""
        bad_call = self.worker is not None and self.worker.exit_code == 2  # as argparse exits
        cause, remedy, lines = self._post_mortem()
        headline = hang or f"The {self.plan.name} ended: {cause.rstrip('.')}. {remedy}".strip()
        shown = [f"  | {line}" for line in useful_lines(lines)]
        text = "\n".join([headline, *shown, f"Its log is {self._log.path}"])
        return UsageError(text) if bad_call else SpectreError(text)

    def record(self) -> WorkerRecord:
        return WorkerRecord(
            name=self.plan.name,
            role=self.plan.role,
            model=self.plan.model,
            url=self.plan.url,
            endpoint=self.plan.endpoint,
            process=Process(self.worker.pid, self.worker.started) if self.worker else None,
            cpus=list(self.plan.placement.cpus),
            gpus=[gpu.uuid for gpu in self.plan.placement.gpus],
        )

    def _retry_later(self, what: str, lived_s: float) -> str:
        delay = self._backoff.delay_after(lived_s)
        self.restart_at = time.monotonic() + delay
        return f"The {self.plan.name} {what}. Restarting it in {delay:.0f} s."

    def _post_mortem(self) -> tuple[str, str, list[str]]:
        worker = self.worker
        assert worker
        dead = self.liveness.dead_process() if self.liveness else None
        self.stop()
        lines = worker.last_words()
        return *diagnose(lines, worker.exit_code, dead), lines

    def _note_milestone(self, line: str) -> None:
        if line.startswith(NOTE_PREFIX):
            self._report(f"{self.plan.name}: {line.removeprefix(NOTE_PREFIX)}")
        for sign in [sign for sign in self._milestones if sign in line]:
            self._report(f"{self.plan.name}: {self._milestones.pop(sign)}")
