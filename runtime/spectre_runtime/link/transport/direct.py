"""Frames over a plain Unix socket, beside a drafter's IPC address.

ZMQ hands every frame to a thread of its own on each side, and waking those costs a GPU's round more
than all its other messaging. Here a frame goes from one scheduler straight to the other.
"""

import select
import socket
import time
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

from spectre_runtime.link.protocol.wire import MAX_FRAME_BYTES

QUEUE_FRAMES = 64  # that may wait for one peer; more are dropped, which the protocol survives
_MOST_CONNECTIONS = 256
_HEADER_BYTES = 4  # a frame's length
_READ_BYTES = 1 << 16
# ZMQ keeps names that start with a zero byte for itself, and its own are shorter.
_SENDER_PREFIX = b"\0direct "


def direct_path(address: str) -> str | None:
    """None on the network, and in the abstract namespace, which has no permissions."""
    path = address.removeprefix("ipc://")
    return None if path == address or path.startswith("@") else f"{path}.d"


class Connection:
    """It never blocks. Once it has failed, `closed` is true."""

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(False)
        # What the kernel will not take at once waits until this end next sends or receives.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_FRAME_BYTES)
        self._stream = stream
        self._unsent: deque[memoryview] = deque()
        self._unread = bytearray()
        self.fd = stream.fileno()
        self.closed = False
        self.heard = time.monotonic()  # when it opened, or a whole frame last came

    @classmethod
    def to(cls, path: str) -> "Connection | None":
        connection = cls(socket.socket(socket.AF_UNIX))
        try:
            connection._stream.connect(path)
        except OSError:
            connection.close()
            return None
        return connection

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, frame: bytes) -> None:
        if len(self._unsent) < QUEUE_FRAMES:
            self._unsent.append(memoryview(len(frame).to_bytes(_HEADER_BYTES, "big") + frame))
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                first = self._unsent[0]
                sent = self._stream.send(first, socket.MSG_NOSIGNAL)
                if sent < len(first):
                    self._unsent[0] = first[sent:]
                    return
                self._unsent.popleft()
        except BlockingIOError:
            return
        except OSError:
            self.close()

    def receive(self) -> list[bytes]:
        """The frames that have arrived whole. Call when the socket is readable."""
        is_open = self._read()
        unread, frames, length = self._unread, [], 0
        while len(unread) >= _HEADER_BYTES:
            length = int.from_bytes(unread[:_HEADER_BYTES], "big")
            if len(unread) < _HEADER_BYTES + length:
                break
            frames.append(bytes(unread[_HEADER_BYTES : _HEADER_BYTES + length]))
            del unread[: _HEADER_BYTES + length]
        if frames:
            self.heard = time.monotonic()
        if not is_open or length > MAX_FRAME_BYTES:
            self.close()
        return frames

    def _read(self) -> bool:
        """All that is there, up to about the largest frame. False once the other end has gone."""
        try:
            while data := self._stream.recv(_READ_BYTES):
                self._unread += data
                if len(data) < _READ_BYTES or len(self._unread) > MAX_FRAME_BYTES:
                    return True
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._stream.close()
        self._unsent.clear()
        self.closed = True


def serve(epoll: select.epoll, connection: Connection, events: int) -> list[bytes]:
    """Act on what `epoll` reported for this connection. Returns the frames that arrived."""
    frames = connection.receive()
    if events & select.EPOLLOUT:
        connection.flush()
        watch(epoll, connection)
    return frames


def watch(epoll: select.epoll, connection: Connection) -> None:
    """Have `epoll` report room to send, for as long as frames wait for it."""
    if not connection.closed:  # closing has taken it out
        epoll.modify(connection.fd, select.EPOLLIN | select.EPOLLOUT * connection.has_unsent)


class Listener:
    """A drafter's end. `readable` can be polled for all of its connections at once."""

    def __init__(self, path: str) -> None:
        self._server = socket.socket(socket.AF_UNIX)
        self._server.setblocking(False)
        if Path(path).is_socket():  # of an earlier start
            Path(path).unlink()
        self._server.bind(path)
        self._server.listen(_MOST_CONNECTIONS)
        self.readable = select.epoll()
        self.readable.register(self._server, select.EPOLLIN)
        self._numbers = count()
        self._senders: dict[int, bytes] = {}  # by file descriptor
        self.connections: dict[bytes, Connection] = {}

    def receive(self) -> list[tuple[bytes, bytes]]:
        frames: list[tuple[bytes, bytes]] = []
        for fd, events in self.readable.poll(0):
            if (sender := self._senders.get(fd)) is None:
                self._accept()
                continue
            connection = self.connections[sender]
            frames += [(sender, frame) for frame in serve(self.readable, connection, events)]
            if connection.closed:
                del self._senders[fd], self.connections[sender]
        return frames

    def send(self, sender: bytes, frame: bytes) -> None:
        connection = self.connections[sender]
        connection.send(frame)
        if connection.closed:
            del self._senders[connection.fd], self.connections[sender]
        elif connection.has_unsent:
            watch(self.readable, connection)

    def has_closed(self, sender: bytes) -> bool:
        return sender.startswith(_SENDER_PREFIX) and sender not in self.connections

    def close_silent(self, since: float) -> None:
        for sender, connection in list(self.connections.items()):
            if connection.heard < since:
                connection.close()
                del self._senders[connection.fd], self.connections[sender]

    def _accept(self) -> None:
        with suppress(OSError):  # it has left again, or this process is short of descriptors
            connection = Connection(self._server.accept()[0])
            if len(self.connections) >= _MOST_CONNECTIONS:
                connection.close()
                return
            sender = _SENDER_PREFIX + b"%d" % next(self._numbers)
            self._senders[connection.fd], self.connections[sender] = sender, connection
            self.readable.register(connection.fd, select.EPOLLIN)
