"""The draft link's sockets: a drafter binds a ROUTER, and each target connects a DEALER to it.

On one machine they go direct instead, if both can.
"""

import hashlib
import math
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache

import zmq
from zmq.utils import z85

from spectre_runtime.link.protocol.wire import MAX_FRAME_BYTES
from spectre_runtime.link.transport.direct import (
    QUEUE_FRAMES,
    Connection,
    Listener,
    direct_path,
    serve,
    watch,
)
from spectre_runtime.link.transport.router_connections import RouterConnections

# Taken in at once, so that a flood cannot keep a scheduler from its own work.
_FRAMES_PER_TURN = 256
_RECONNECT_MS = 100
_KEEPALIVE_S = 10
_PARTING_MS = 500  # for the last frames on a closed socket; ZMQ sends them in the background
# As plain numbers: arithmetic on enums is slow enough to show in a round.
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class DrafterSocket:
    def __init__(self, address: str, secret: str | None) -> None:
        self.socket = _socket(zmq.ROUTER, address)
        if secret and address.startswith("tcp://"):
            self.socket.curve_secretkey = _server_keys(secret)[1]
            self.socket.curve_server = True
        previous = os.umask(0o077)  # an IPC socket is a file, and prompts pass through it
        self._direct: Listener | None = None
        try:
            # First, so that no target begins with ZMQ and then changes over.
            with suppress(OSError):  # such as a path that is now too long
                self._direct = Listener(path) if (path := direct_path(address)) else None
            self.socket.bind(address)
        finally:
            os.umask(previous)
        self._connections = RouterConnections(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))
        # What a `zmq.Poller` must watch to learn of frames.
        self.sources: list[zmq.Socket | int] = [self.socket]
        if self._direct:
            self.sources.append(self._direct.readable.fileno())

    def receive(self) -> list[tuple[bytes, bytes]]:
        """(sender, frame) for what has arrived."""
        frames: list[tuple[bytes, bytes]] = []
        while len(frames) < _FRAMES_PER_TURN and int(self.socket.get(_EVENTS)) & _READABLE:
            parts = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
            frames.append((parts[0].bytes, parts[-1].bytes))
            self._connections.heard(frames[-1][0], parts[-1])
        return frames + self._direct.receive() if self._direct else frames

    def send(self, target: bytes, frame: bytes) -> None:
        if self._direct and target in self._direct.connections:
            self._direct.send(target, frame)
        else:
            self.socket.send_multipart([target, frame], zmq.NOBLOCK)  # a ROUTER drops when full

    def has_closed(self, target: bytes) -> bool:
        """Known only of a direct connection."""
        return self._direct is not None and self._direct.has_closed(target)

    def close_silent(self, seconds: float) -> None:
        """Close the connections that have brought no frame for so long."""
        since = time.monotonic() - seconds
        self._connections.close_silent(since)
        if self._direct:
            self._direct.close_silent(since)


class TargetSockets:
    def __init__(self, addresses: Sequence[str], secret: str | None, spin_s: float = 0.0) -> None:
        """A wait keeps its core busy for the first `spin_s`, since a sleeping thread wakes late."""
        self._secret = secret
        if secret:
            _server_keys(secret)  # now, since deriving them would hold a later round up
        # These four are by drafter.
        self._sockets: dict[int, zmq.Socket] = {}
        self._addresses: dict[int, str] = {}
        self._paths: dict[int, str | None] = {}
        self._direct: dict[int, Connection] = {}
        self._spin_s = spin_s
        self.on_spin: Callable[[float], None] = lambda seconds: None  # told the CPU time of waits
        self.while_asleep: Callable[[], AbstractContextManager[None]] = nullcontext
        self._readable = select.epoll()
        self._poller = zmq.Poller()
        self._pollers: list[zmq.Poller] = []
        self.wake(self._poller)
        for drafter, address in enumerate(addresses):
            self.open(drafter, address)

    def wake(self, poller: zmq.Poller) -> None:
        """Have `poller` report the frames of every drafter, those that are added later included."""
        self._pollers.append(poller)
        for source in (self._readable.fileno(), *self._sockets.values()):
            poller.register(source, zmq.POLLIN)

    def open(self, drafter: int, address: str) -> None:
        self._sockets[drafter] = socket = dealer(address, self._secret)
        self._addresses[drafter], self._paths[drafter] = address, direct_path(address)
        socket.connect(address)
        for poller in self._pollers:
            poller.register(socket, zmq.POLLIN)

    def drop(self, drafter: int) -> None:
        if connection := self._direct.pop(drafter, None):
            connection.close()
        socket = self._sockets.pop(drafter)
        del self._addresses[drafter], self._paths[drafter]
        for poller in self._pollers:
            poller.unregister(socket)
        socket.close(_PARTING_MS)

    def close(self) -> None:
        for drafter in list(self._sockets):
            self.drop(drafter)
        self._readable.close()

    def now(self) -> float:
        return time.monotonic()

    def send(self, drafter: int, frame: bytes) -> None:
        if connection := self._direct.get(drafter) or self._go_direct(drafter):
            connection.send(frame)
            if connection.closed:
                del self._direct[drafter]
            elif connection.has_unsent:
                watch(self._readable, connection)
            return
        with suppress(zmq.Again):
            self._sockets[drafter].send(frame, zmq.NOBLOCK)

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        if timeout <= 0:
            return self._arrived()
        started, used = time.monotonic(), time.thread_time()
        while not (frames := self._arrived()) and (waited := time.monotonic() - started) < timeout:
            if waited >= self._spin_s:
                with self.while_asleep():
                    self._poller.poll(math.ceil((timeout - waited) * 1e3))
        self.on_spin(time.thread_time() - used)
        return frames

    def reconnect(self, drafter: int) -> None:
        if connection := self._direct.pop(drafter, None):
            connection.close()
        # The socket stays, because the scheduler's poller watches it too.
        socket, address = self._sockets[drafter], self._addresses[drafter]
        with suppress(zmq.ZMQError):  # ZMQ forgets an address whose peer broke its framing
            socket.disconnect(address)
        socket.connect(address)

    def _arrived(self) -> list[tuple[int, bytes]]:
        frames: list[tuple[int, bytes]] = []
        for fd, events in self._readable.poll(0):
            index, connection = next(item for item in self._direct.items() if item[1].fd == fd)
            frames += [(index, frame) for frame in serve(self._readable, connection, events)]
            if connection.closed:
                del self._direct[index]
        for index, socket in self._sockets.items():
            if not (frames and index in self._direct):
                frames += [(index, parts[-1]) for parts in _drain(socket)]
        return frames

    def _go_direct(self, drafter: int) -> Connection | None:
        path = self._paths[drafter]
        connection = Connection.to(path) if path else None
        if connection:
            self._direct[drafter] = connection
            self._readable.register(connection.fd, select.EPOLLIN)
        return connection


def _socket(kind: int, address: str) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = QUEUE_FRAMES
    # ZMQ cuts the connection without a word, so leave room to count frames just over the limit.
    socket.maxmsgsize = 2 * MAX_FRAME_BYTES
    socket.ipv6 = address.startswith("tcp://[")
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _KEEPALIVE_S
    return socket


def dealer(address: str, secret: str | None) -> zmq.Socket:
    """A target's socket, ready to connect."""
    socket = _socket(zmq.DEALER, address)
    socket.immediate = True  # nothing piles up for a drafter that is not there
    socket.reconnect_ivl = _RECONNECT_MS
    if secret and address.startswith("tcp://"):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = _server_keys(secret)[0]
    return socket


@cache
def _server_keys(secret: str) -> tuple[bytes, bytes]:
    """CURVE never sends the server's public key, so only a holder of the secret can greet it."""
    seed = hashlib.scrypt(secret.encode(), salt=b"spectre link", n=1 << 14, r=8, p=1, dklen=32)
    private = z85.encode(seed)
    return zmq.curve_public(private), private


def _drain(socket: zmq.Socket) -> list[list[bytes]]:
    messages: list[list[bytes]] = []
    while len(messages) < _FRAMES_PER_TURN and int(socket.get(_EVENTS)) & _READABLE:
        messages.append(socket.recv_multipart(zmq.NOBLOCK))
    return messages
