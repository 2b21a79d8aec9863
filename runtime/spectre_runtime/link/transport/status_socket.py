"""A drafter's status for this user's other processes, on an abstract Unix socket.

It needs no folder, ends with its process, and can be listed. Like a port, its name belongs to the
network namespace. Anyone could bind or reach such a name, so both sides check who the other is.
"""

import hashlib
import logging
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MAX_STATUS_BYTES = 1 << 20
_ANSWER_S = 2.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

logger = logging.getLogger(__name__)


def socket_name(host: str, port: int) -> str:
    """For the server whose API listens there."""
    return _prefix() + hashlib.sha256(ascii((host, port)).encode()).hexdigest()[:16]


def listening_names() -> list[str]:
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return []
    return sorted(set(re.findall(rf" @({_prefix()}[0-9a-f]{{16}})$", table, re.MULTILINE)))


def serve_status(name: str, status: Callable[[], bytes]) -> None:
    """Answer from a thread, which sleeps until it is asked. Raises OSError if the name is taken."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{name}")
        listener.listen()
    except OSError:
        listener.close()
        raise

    def serve() -> None:
        while True:
            try:
                with listener.accept()[0] as connection, suppress(ConnectionError, TimeoutError):
                    if _is_ours(connection):
                        connection.settimeout(_ANSWER_S)
                        connection.sendall(status())
            except Exception:
                logger.exception("The drafter could not report its status")
                time.sleep(_ANSWER_S)  # such as for want of descriptors, which may last

    threading.Thread(target=serve, name="spectre-status", daemon=True).start()


def read_status(name: str) -> bytes | None:
    """None when no process of this user's answers in time."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_S)
        connection.connect(f"\0{name}")
        if _is_ours(connection):
            with connection.makefile("rb") as stream:
                return stream.read(MAX_STATUS_BYTES) or None
    return None


def _prefix() -> str:
    return f"spectre-drafter-{os.geteuid()}-"


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()
