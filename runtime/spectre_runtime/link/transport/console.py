"""Questions from the target's HTTP process to its scheduler, answered beside the rounds."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import zmq

_ANSWER_MS = 2000
_CHECK_SOCKET_MS = 1000  # sooner than a question gives up
_MAX_QUESTION_BYTES = 1 << 16

logger = logging.getLogger(__name__)


def _path(run_dir: str, replica: int) -> Path:
    return Path(run_dir) / (f"console-{replica}" if replica else "console")


def _address(run_dir: str, replica: int) -> str:
    return f"ipc://{_path(run_dir, replica)}"


def count_consoles(run_dir: str) -> int:
    return sum(1 for _ in Path(run_dir).glob("console*"))


def serve_console(run_dir: str, answer: Callable[[str, bytes], bytes], replica: int = 0) -> None:
    """Answer from a thread, so that a long pass delays no status and no status delays a round."""
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.REP)
    socket.linger, socket.maxmsgsize = 0, _MAX_QUESTION_BYTES
    socket.bind(_address(run_dir, replica))

    def serve() -> None:
        while True:
            if not socket.poll(_CHECK_SOCKET_MS):
                with suppress(OSError, zmq.ZMQError):  # until the supervisor restores the folder
                    if not _path(run_dir, replica).is_socket():
                        socket.bind(_address(run_dir, replica))
                continue
            question = socket.recv_multipart()
            try:
                reply = answer(question[0].decode(), question[-1])
            except Exception:
                logger.exception("The console could not answer")
                reply = b""
            socket.send(reply)

    threading.Thread(target=serve, name="spectre-console", daemon=True).start()


def ask_console(run_dir: str, topic: str, body: bytes = b"", replica: int = 0) -> bytes | None:
    """None when the scheduler does not answer in time."""
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.REQ)
    with socket:
        socket.linger = 0
        socket.connect(_address(run_dir, replica))
        socket.send_multipart([topic.encode(), body], zmq.NOBLOCK)
        return (socket.recv() or None) if socket.poll(_ANSWER_MS) else None
