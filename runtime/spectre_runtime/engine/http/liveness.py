"""A heartbeat in each of a worker's processes, and `/ready` that fails while one is late."""

import os
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.tokenizer_manager import TokenizerManager

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.fatal import announce
from spectre_runtime.telemetry.heartbeat import Heartbeat, HeartbeatTable

_heartbeat: Heartbeat | None = None  # a process has one


def _start_heartbeat(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    global _heartbeat
    original(*args, **kwargs)
    if _heartbeat is None and (table := HeartbeatTable.inherited()):
        try:
            _heartbeat = Heartbeat(table)
        except OSError as error:  # a Python with file capabilities keeps its /proc private
            announce(f"process {os.getpid()} is not watched for hangs ({error})")


def _detokenize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang's watchdog ends a scheduler that is stuck in a step, but not a detokenizer."""
    if _heartbeat is None:
        return original(*args, **kwargs)
    _heartbeat.busy_since = time.monotonic()
    try:
        return original(*args, **kwargs)
    finally:
        _heartbeat.busy_since = None


def _is_ready(original: Callable[..., bool], manager: TokenizerManager) -> bool:
    table = HeartbeatTable.inherited()
    return original(manager) and not (table and table.any_late())


HOOKS: Hooks = {
    # Every process that the server starts calls this, but a spawned detokenizer before any plugin.
    Seam.CHILD_PROCESS_START: _start_heartbeat,
    Seam.DETOKENIZER_INIT: _start_heartbeat,
    Seam.DETOKENIZE: _detokenize,
    Seam.IS_READY: _is_ready,
}


def _forget_heartbeat() -> None:
    global _heartbeat
    _heartbeat = None


def register() -> None:
    os.register_at_fork(after_in_child=_forget_heartbeat)  # replicas fork from their controller
