"""Questions that only SGLang or transformers can answer, asked in a process of their own.

Importing SGLang takes some ten seconds, so the process stays a while for the next question.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import TypeVar

import msgspec

from spectre_runtime.errors import SpectreError
from spectre_runtime.worker_spec import SGLANG_VERSION

TIMEOUT_S = 300
IDLE_S = 30  # after which the process exits, and frees its memory for the workers
END_OF_ANSWER = "spectre: end of answer"
REINSTALL = f"To repair it, run `pip install --force-reinstall --no-deps sglang=={SGLANG_VERSION}`."

Answer = TypeVar("Answer")

_idle: dict[bool, subprocess.Popen[bytes]] = {}  # by whether it sees the GPUs


def ask_engine(
    module: str, question: object, shape: type[Answer], with_gpus: bool = False
) -> Answer:
    """`module` runs as a script: it reads JSON, and answers with its last line of output."""
    request = b"%s %s\n" % (module.encode(), msgspec.json.encode(question))
    process = _idle.pop(with_gpus, None)
    if not (process and (last_line := _exchange(process, request))):  # it may have just exited
        process = _start(with_gpus)
        last_line = _exchange(process, request)
    try:
        answer = msgspec.json.decode(last_line, type=shape)
    except msgspec.DecodeError:
        process.kill()
        cause = last_line or f"exit code {process.wait()}"
        raise SpectreError(f"SGLang failed to answer: {cause}\n{REINSTALL}") from None
    _idle[with_gpus] = process
    return answer


def _start(with_gpus: bool) -> subprocess.Popen[bytes]:
    mask = {} if with_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(
        [sys.executable, "-Pu", "-m", "spectre_runtime.engine.queries", str(IDLE_S)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | mask | {"HF_HUB_OFFLINE": "1"},
    )
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process


def _exchange(process: subprocess.Popen[bytes], request: bytes) -> str:
    """The last line that the query prints: its answer, or the error that ended it."""
    assert process.stdin and process.stdout
    expiry, killer = time.monotonic() + TIMEOUT_S, threading.Timer(TIMEOUT_S, process.kill)
    killer.start()
    last_line = ""
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        for raw in process.stdout:
            if (line := raw.decode(errors="replace").strip()) == END_OF_ANSWER:
                break
            last_line = line or last_line
        if time.monotonic() >= expiry:
            raise SpectreError(
                f"SGLang took over {TIMEOUT_S} s to import. Check the disk and `nvidia-smi`."
            )
        return last_line
    finally:
        killer.cancel()
