"""What a worker has the supervisor show: a note, or the cause of its end."""

import os
import signal
import sys
from multiprocessing import parent_process
from typing import NoReturn

from spectre_runtime.worker_spec import FATAL_PREFIX, NOTE_PREFIX, SGLANG_VERSION

REINSTALL = f"Install sglang=={SGLANG_VERSION}, unmodified."


def announce(note: str) -> None:
    print(f"\n{NOTE_PREFIX}{note}", file=sys.stderr, flush=True)  # a progress bar may hold the line


def fatal(cause: str) -> NoReturn:
    """Raising is not enough: SGLang logs a plugin's exception and carries on without it."""
    print(FATAL_PREFIX + cause, file=sys.stderr, flush=True)
    if parent := parent_process():
        os.kill(parent.pid or os.getppid(), signal.SIGQUIT)  # SGLang's sign that a child failed
    os._exit(1)
