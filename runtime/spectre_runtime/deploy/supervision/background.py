"""A supervisor in a process of its own, for `--detach` and for commands that start a deployment.

The plan and the secrets go in through a pipe, and progress comes back through another. The
supervisor stops when the first pipe closes, unless it has been released.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec

from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.plan import DeploymentPlan, Launch
from spectre_runtime.deploy.supervision.supervisor import Supervisor
from spectre_runtime.errors import SpectreError, UsageError

RELEASE = "release\n"
# Lines that end the progress. After those of an error, the rest of the output is its message.
READY, ERROR, USAGE_ERROR = "\0ready\n", "\0error\n", "\0usage error\n"
STOP_MARGIN_S = 30


class BackgroundSupervisor:
    def __init__(self, launch: Launch) -> None:
        self._drain_timeout = launch.plan.drain_timeout
        self._released = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._send(msgspec.json.encode((launch.plan, launch.secrets)).decode() + "\n")

    def await_ready(self, report: Report) -> None:
        """The supervisor's own start timeout bounds this wait."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line == READY:
                return
            if line in (ERROR, USAGE_ERROR):
                message = self._process.stdout.read()
                raise SpectreError(message) if line == ERROR else UsageError(message)
            report(line.rstrip())
        raise SpectreError("The deployment was stopped before it was ready. See `spectre logs`.")

    def release(self) -> None:
        self._send(RELEASE)
        self._released = True

    def close(self) -> None:
        """Stop the deployment, unless it has been released."""
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
        if not self._released:
            try:
                self._process.wait(self._drain_timeout + STOP_MARGIN_S)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def _send(self, text: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # await_ready reports why it ended
            self._process.stdin.write(text)
            self._process.stdin.flush()


def _tell(text: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, text.encode(errors="replace"))


def _announce_ready() -> None:
    _tell(READY)
    nowhere = os.open(os.devnull, os.O_WRONLY)  # nobody reads the pipe from here on
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _stop_when_abandoned(supervisor: Supervisor) -> None:
    if os.read(0, len(RELEASE)) != RELEASE.encode():
        supervisor.request_stop()


def main() -> None:
    plan, secrets = msgspec.json.decode(
        sys.stdin.buffer.readline(), type=tuple[DeploymentPlan, Secrets]
    )
    supervisor = Supervisor(plan, secrets, lambda text: _tell(f"{text}\n"))
    threading.Thread(target=_stop_when_abandoned, args=(supervisor,), daemon=True).start()
    try:
        supervisor.run(_announce_ready)
    except SpectreError as error:
        _tell((USAGE_ERROR if isinstance(error, UsageError) else ERROR) + str(error))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
