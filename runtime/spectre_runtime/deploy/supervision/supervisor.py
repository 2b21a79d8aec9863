"""The life of a deployment: start its workers, watch them, and drain them at the end."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from traceback import format_exc
from urllib.parse import urlsplit

import psutil
from msgspec.structs import astuple

from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.plan import DeploymentPlan, WorkerPlan
from spectre_runtime.deploy.planning.ports import port_in_use
from spectre_runtime.deploy.supervision.liveness_probe import DEFAULT_HANG_TIMEOUT_S
from spectre_runtime.deploy.supervision.local_links import LocalLinks
from spectre_runtime.deploy.supervision.logs import SUPERVISOR, Log, log_path
from spectre_runtime.deploy.supervision.readiness import Readiness
from spectre_runtime.deploy.supervision.run_folder import RunFolder
from spectre_runtime.deploy.supervision.supervised_worker import SupervisedWorker
from spectre_runtime.errors import SpectreError
from spectre_runtime.link.transport.drain_socket import DRAIN_TIMEOUT_S, ask_to_drain
from spectre_runtime.telemetry.record import DeploymentRecord, Phase, Process
from spectre_runtime.telemetry.snapshot import RECENT_EVENTS, Event

TICK_S = 0.2
_LAST_EVENTS_S = 0.5  # for the streams that are cut to send their error


class Supervisor:
    def __init__(self, plan: DeploymentPlan, secrets: Secrets, report: Report) -> None:
        self._plan = plan
        self._secrets = secrets
        self._show = report
        self._log = Log(log_path(plan.folder, SUPERVISOR), astuple(secrets))
        self._folder = RunFolder(plan, secrets.generated_admin_key, self._report)
        self._links = LocalLinks(plan.front.url, secrets.api_key)
        self._hang_timeout_s = plan.hang_timeout or DEFAULT_HANG_TIMEOUT_S
        self._workers = [
            SupervisedWorker(worker, secrets, plan.folder, self._report, self._hang_timeout_s)
            for worker in plan.workers
        ]
        self._identity = Process(os.getpid(), psutil.Process().create_time())
        self._silences: set[str] = set()
        self._ticked_at = time.monotonic()
        self._events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._phase: Phase = "starting"
        self._stop_requests = 0
        self._failed = False
        self._cut_requests = 0

    def request_stop(self, *_: object) -> None:
        """The first request drains. A second one ends the drain."""
        self._stop_requests += 1

    def _hang_up(self, *_: object) -> None:
        """A closed terminal sends this twice, from the kernel and from the shell."""
        self._stop_requests = max(self._stop_requests, 1)

    def run(self, on_ready: Callable[[], None]) -> bool:
        """Serve until asked to stop. Returns whether it got as far as serving."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.request_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._hang_up)
        with self._folder.claimed(self._record()):
            try:
                if not self._start():
                    return False
                on_ready()
                self._watch()
                self._drain()
                return True
            except Exception as error:  # when detached, only the log can show it
                self._failed = True
                self._note(f"error: {error if isinstance(error, SpectreError) else format_exc()}")
                raise
            finally:
                self._enter("stopping")
                for supervised in self._workers:
                    supervised.stop()
                self._note("Stopped")

    def _start(self) -> bool:
        for supervised in self._workers:
            supervised.start()
            self._report(f"{supervised.plan.name}: starting")
        self._enter("starting")
        readiness = Readiness(self._plan, self._secrets, self._report, self._check_port)
        outcome = _in_thread(readiness.reach)
        deadline = time.monotonic() + self._plan.start_timeout
        try:
            while not wait([outcome], TICK_S).done:
                if self._stop_requests:
                    return False
                self._folder.repair()
                self._raise_if_any_ended()
                if time.monotonic() > deadline:
                    raise self._workers[0].failure(
                        f"Still waiting for {readiness.waiting_for} after "
                        f"{self._plan.start_timeout:.0f} s. Raise --start-timeout if it is slow."
                    )
        finally:
            readiness.cancelled.set()
        if outcome.exception():
            time.sleep(1)  # a dying worker drops its connections just before it exits
            self._raise_if_any_ended()
        outcome.result()
        self._enter("ready")
        self._note("Ready")
        return True

    def _check_port(self, plan: WorkerPlan) -> None:
        """An answer may come from a server that took the port while ours was loading."""
        worker = self._workers[self._plan.workers.index(plan)].worker
        port = urlsplit(plan.url).port
        if worker and worker.has_lost_port(port):
            raise port_in_use(port, "--port" if plan is self._plan.front else "--draft-port")

    def _raise_if_any_ended(self) -> None:
        for supervised in self._workers:
            if supervised.has_ended:
                raise supervised.failure()

    def _watch(self) -> None:
        front, *drafters = self._workers
        for supervised in self._workers:
            supervised.watch(loaded=True)
        while not self._stop_requests:
            elapsed_s = self._tick()
            if front.has_ended:
                raise front.failure()
            if hang := self._hang(front, elapsed_s):
                raise front.failure(
                    f"The {front.plan.name} {hang}. Start it again, "
                    "with a longer --hang-timeout if the machine is that slow."
                )
            for supervised in drafters:
                self._keep_running(supervised, elapsed_s)
            self._note_silence()
        for supervised in self._workers:
            supervised.stop_watching()

    def _tick(self) -> float:
        """Wait, and return the time since the last tick, less any pause of our own."""
        time.sleep(TICK_S)
        self._folder.repair()
        last, self._ticked_at = self._ticked_at, time.monotonic()
        return min(self._ticked_at - last, 2 * TICK_S)

    def _hang(self, supervised: SupervisedWorker, elapsed_s: float) -> str | None:
        if supervised.liveness is None:
            return None
        if supervised.liveness.lost_after(elapsed_s):
            process = supervised.liveness.late_process()
            return f"hangs: its {process} was silent for {self._hang_timeout_s:.0f} s"
        if not supervised.liveness.loaded and supervised.age_s > self._plan.start_timeout:
            return f"did not load in {self._plan.start_timeout:.0f} s"
        return None

    def _keep_running(self, supervised: SupervisedWorker, elapsed_s: float) -> None:
        if supervised.has_ended:
            self._record_event("restart", supervised.schedule_restart())
        elif fault := self._hang(supervised, elapsed_s) or self._lost_link(supervised):
            self._record_event("restart", supervised.schedule_restart(fault))
        elif supervised.restart_at is not None and time.monotonic() >= supervised.restart_at:
            self._record_event("restart", supervised.restart())

    def _lost_link(self, supervised: SupervisedWorker) -> str | None:
        loaded = supervised.liveness is not None and supervised.liveness.loaded
        if loaded and self._links.is_lost(supervised.plan.endpoint or ""):
            return "cannot be reached: its socket was deleted"
        return None

    def _note_silence(self) -> None:
        late = {
            f"The {supervised.plan.name}'s {process} is silent."
            for supervised in self._workers
            if supervised.liveness and (process := supervised.liveness.late_process())
        }
        new, self._silences = late - self._silences, late
        phase: Phase = "degraded" if late else "ready"
        if phase != self._phase:
            self._enter(phase)
        for text in sorted(new):
            self._record_event("hang", text)

    def _drain(self) -> None:
        self._enter("stopping")
        self._report(
            f"Stopping: requests in flight have {self._plan.drain_timeout:.0f} s to finish"
        )
        deadline = time.monotonic() + self._plan.drain_timeout
        for supervised in self._workers:  # the target first, so that it still has drafts
            if supervised.worker and supervised.is_serving:
                supervised.worker.ask_to_drain()
            if link := supervised.plan.endpoint:
                self._await_targets(link, min(deadline, time.monotonic() + DRAIN_TIMEOUT_S))
            while supervised.is_serving and self._stop_requests < 2 and time.monotonic() < deadline:
                self._tick()
            if supervised.is_serving and (count := supervised.cut_requests()):
                self._cut_requests += count
                self._report(f"Cut {count} of the {supervised.plan.name}'s requests short")
                time.sleep(_LAST_EVENTS_S)
            supervised.stop()

    def _await_targets(self, link: str, deadline: float) -> None:
        """Until those of the drafter at `link` have moved their requests elsewhere."""
        while not ask_to_drain(link) and self._stop_requests < 2 and time.monotonic() < deadline:
            self._tick()

    def _record_event(self, kind: str, text: str) -> None:
        self._events.append(Event(time.time(), kind, text))
        self._enter(self._phase)
        self._report(text)

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._folder.update(self._record())

    def _record(self) -> DeploymentRecord:
        return DeploymentRecord(
            phase=self._phase,
            supervisor=self._identity,
            setup_key=self._plan.setup_key,
            workers=[supervised.record() for supervised in self._workers],
            events=list(self._events),
            failed=self._failed,
            cut_requests=self._cut_requests,
        )

    def _report(self, text: str) -> None:
        self._note(text)
        self._show(text)

    def _note(self, text: str) -> None:
        self._log.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Unlike an executor's, this thread does not hold up the exit."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
