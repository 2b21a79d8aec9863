"""The life of a deployment: start its workers, watch them, and drain them at the end."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from traceback import format_exc

import msgspec
import psutil

from spectre_runtime.deploy.command import Secrets
from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.plan import Plan
from spectre_runtime.deploy.runs import TUNING_FILE, claim_run_folder, linked
from spectre_runtime.deploy.supervision.logs import SUPERVISOR, Log, log_path
from spectre_runtime.deploy.supervision.pulse import Pulse
from spectre_runtime.deploy.supervision.readiness import Readiness
from spectre_runtime.deploy.supervision.seat import Seat
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import DeploymentRecord, Phase, Process, write_record
from spectre_runtime.telemetry.snapshot import RECENT_EVENTS, Event

TICK_S = 0.2


class Supervisor:
    def __init__(self, plan: Plan, secrets: Secrets, report: Report) -> None:
        self._plan = plan
        self._secrets = secrets
        self._show = report
        self._log = Log(log_path(plan.folder, SUPERVISOR), (secrets.api_key, secrets.link))
        self._seats = [Seat(worker, secrets, plan.folder, self._report) for worker in plan.workers]
        self._events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._phase: Phase = "starting"
        self._stop_requests = 0

    def request_stop(self, *_: object) -> None:
        """The first request drains. A second one ends the drain."""
        self._stop_requests += 1

    def run(self, on_ready: Callable[[], None]) -> bool:
        """Serve until asked to stop. Returns whether it got as far as serving."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self.request_stop)
        folder = self._plan.folder
        with claim_run_folder(folder), linked(Path(self._plan.short_dir), folder):
            try:
                if not self._start():
                    return False
                on_ready()
                self._watch()
                self._drain()
                return True
            except Exception as error:  # when detached, the log is the only witness
                self._note(f"error: {error if isinstance(error, SpectreError) else format_exc()}")
                raise
            finally:
                self._enter("stopping")
                for seat in self._seats:
                    seat.vacate()
                self._note("Stopped")

    def _start(self) -> bool:
        (self._plan.folder / TUNING_FILE).write_bytes(msgspec.json.encode(self._plan.tuning))
        for seat in self._seats:
            seat.fill()
            self._report(f"{seat.plan.name}: starting")
        self._enter("starting")
        readiness = Readiness(self._plan, self._secrets.api_key, self._report)
        outcome = _in_thread(readiness.reach)
        deadline = time.monotonic() + self._plan.start_timeout
        try:
            while not wait([outcome], TICK_S).done:
                if self._stop_requests:
                    return False
                self._raise_if_any_ended()
                if time.monotonic() > deadline:
                    raise self._seats[0].failure(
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

    def _raise_if_any_ended(self) -> None:
        for seat in self._seats:
            if seat.has_ended:
                raise seat.failure()

    def _watch(self) -> None:
        front, *drafters = self._seats
        patience_s = self._plan.hang_timeout
        # A drafter that runs alone has no status route. Its targets' breakers notice a hang.
        pulse = Pulse(front.plan.url, self._secrets.api_key, patience_s) if patience_s else None
        try:
            while not self._stop_requests:
                if front.has_ended:
                    raise front.failure()
                if pulse and pulse.lost_after(TICK_S):
                    raise front.failure(
                        f"The target hangs: its scheduler was silent for {patience_s:.0f} s. "
                        "Start it again, with a longer --hang-timeout if the machine is that slow."
                    )
                for seat in drafters:
                    self._keep_running(seat)
                time.sleep(TICK_S)
        finally:
            if pulse:
                pulse.close()

    def _keep_running(self, seat: Seat) -> None:
        if seat.has_ended:
            self._record_restart(seat.schedule_restart())
        elif seat.restart_at is not None and time.monotonic() >= seat.restart_at:
            self._record_restart(seat.restart())

    def _drain(self) -> None:
        self._enter("stopping")
        self._report(
            f"Stopping: requests in flight have {self._plan.drain_timeout:.0f} s to finish"
        )
        deadline = time.monotonic() + self._plan.drain_timeout
        for seat in self._seats:  # the target first, while its drafters still draft
            if seat.worker and seat.is_serving:
                seat.worker.ask_to_drain()
            while seat.is_serving and self._stop_requests < 2 and time.monotonic() < deadline:
                time.sleep(TICK_S)
            seat.vacate()

    def _record_restart(self, text: str) -> None:
        self._events.append(Event(time.time(), "restart", text))
        self._enter(self._phase)
        self._report(text)

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        record = DeploymentRecord(
            phase=phase,
            supervisor=Process(os.getpid(), psutil.Process().create_time()),
            setup_key=self._plan.setup_key,
            workers=[seat.record() for seat in self._seats],
            events=list(self._events),
        )
        try:
            write_record(self._plan.folder, record)
        except OSError as error:
            text = f"Cannot write to {self._plan.folder}: {error.strerror}. Check the disk."
            if phase == "starting":
                raise SpectreError(text) from None
            self._report(text)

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
