"""Stopping a deployment from another process."""

from contextlib import suppress

import psutil

from spectre_runtime.deploy.supervision.runs import Run
from spectre_runtime.deploy.supervision.worker import KILL_TIMEOUT_S, await_end
from spectre_runtime.errors import SpectreError


def stop(run: Run, timeout_s: float) -> bool:
    """Let it drain, and kill it after `timeout_s`. Returns whether it ended by itself.

    Only the supervisor is signalled, and only while it proves that it is this run's. When it is
    killed, each worker's guard ends that worker.
    """
    supervisor = run.supervisor()
    if supervisor is None:
        return True
    with suppress(psutil.NoSuchProcess):
        family = [supervisor, *supervisor.children(recursive=True)]
        try:
            supervisor.terminate()
        except psutil.AccessDenied:
            raise SpectreError(
                f"{run.front.url} is another user's. Stop it as that user."
            ) from None
        supervisor.resume()  # in case it was suspended with Ctrl-Z
        if await_end(family, timeout_s):
            return True
        supervisor.kill()
        if not await_end(family, KILL_TIMEOUT_S):
            raise SpectreError(f"{run.front.url} survived SIGKILL. Look for a stuck device driver.")
        return False
    return True
