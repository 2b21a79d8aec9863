"""A drafter's status: served by a thread of its scheduler, and passed on by its HTTP process.

The two meet at a socket named after the API's address, so neither needs a supervisor or a folder.
"""

import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.runtime_context import get_serving

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.link.protocol.messages import Identity
from spectre_runtime.link.transport import control
from spectre_runtime.telemetry.drafter.report import DrafterReport, own_home
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, DraftLoad
from spectre_runtime.telemetry.drafter.stats import DrafterStats
from spectre_runtime.worker_spec import DrafterSpec

logger = logging.getLogger(__name__)


def fixed_status(
    spec: DrafterSpec, identity: Identity, link: str, kv_capacity: int, kv_limit: int
) -> DrafterSnapshot:
    return DrafterSnapshot(
        state="ready",
        time=time.time(),
        started=time.time(),
        model=identity.model,
        url=identity.url,
        pid=os.getppid(),
        host=socket.gethostname(),
        link=link,
        borrowed=spec.is_borrowed,
        kv_capacity=kv_capacity,
        draft=DraftLoad(kv_limit=kv_limit),
        fallbacks=list(identity.fallbacks),
    )


def publish_status(stats: DrafterStats, identity: Identity, run_dir: str) -> None:
    """Call once, in the scheduler. A server drafts on without a status."""
    home = own_home()

    def report(topic: str, body: bytes) -> bytes:
        snapshot = stats.snapshot()
        folder = None if snapshot.borrowed else run_dir
        return msgspec.json.encode(DrafterReport(snapshot, folder, identity.device.units, home))

    try:
        control.serve(_socket_name(), report)
    except OSError as error:
        logger.warning("spectre: this drafter cannot report its status (%s)", error)


def _add_routes(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Only a process that serves HTTP has a tokenizer manager."""
    original(*args, **kwargs)
    from spectre_runtime.engine.http.routes import add_drafter_routes

    add_drafter_routes(_socket_name())


def _socket_name() -> str:
    return control.status_name(get_serving().host, get_serving().port)


HOOKS: Hooks = {Seam.TOKENIZER_MANAGER_INIT: _add_routes}
