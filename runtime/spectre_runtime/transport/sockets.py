"""The draft link's sockets: a drafter binds a ROUTER, and each target connects a DEALER to it."""

import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import zmq
from zmq.utils import z85

from spectre_runtime.protocol.wire import MAX_FRAME_BYTES

# Frames that may wait for one peer. Beyond that they are dropped, which the protocol survives.
_QUEUE_FRAMES = 64
# Taken in at once, so that a flood cannot keep a scheduler from its own work.
_FRAMES_PER_TURN = 256
_RECONNECT_MS = 100
_KEEPALIVE_S = 10


class DrafterSocket:
    def __init__(self, address: str, secret: str | None) -> None:
        self.socket = _socket(zmq.ROUTER, address)
        if secret and address.startswith("tcp://"):
            self.socket.curve_secretkey = _server_keys(secret)[1]
            self.socket.curve_server = True
        previous = os.umask(0o077)  # an IPC socket is a file, and prompts pass through it
        try:
            self.socket.bind(address)
        finally:
            os.umask(previous)

    def receive(self) -> list[tuple[bytes, bytes]]:
        """(sender, frame) for what has arrived."""
        return [(parts[0], parts[-1]) for parts in _drain(self.socket)]

    def send(self, target: bytes, frame: bytes) -> None:
        self.socket.send_multipart([target, frame], zmq.NOBLOCK)  # a ROUTER drops when full


class TargetSockets:
    def __init__(self, addresses: Sequence[str], secret: str | None) -> None:
        self.sockets = [_connect(address, secret) for address in addresses]
        self._poller = zmq.Poller()
        for socket in self.sockets:
            self._poller.register(socket, zmq.POLLIN)

    def now(self) -> float:
        return time.monotonic()

    def send(self, drafter: int, frame: bytes) -> None:
        with suppress(zmq.Again):
            self.sockets[drafter].send(frame, zmq.NOBLOCK)

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        ready = dict(self._poller.poll(math.ceil(timeout * 1e3)))
        return [
            (index, parts[-1])
            for index, socket in enumerate(self.sockets)
            if socket in ready
            for parts in _drain(socket)
        ]


def _socket(kind: int, address: str) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = _QUEUE_FRAMES
    # ZMQ cuts the connection without a word, so leave room to count frames just over the limit.
    socket.maxmsgsize = 2 * MAX_FRAME_BYTES
    socket.ipv6 = address.startswith("tcp://[")
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _KEEPALIVE_S
    return socket


def _connect(address: str, secret: str | None) -> zmq.Socket:
    socket = _socket(zmq.DEALER, address)
    socket.immediate = True  # nothing piles up for a drafter that is not there
    socket.reconnect_ivl = _RECONNECT_MS
    if secret and address.startswith("tcp://"):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = _server_keys(secret)[0]
    socket.connect(address)
    return socket


def _server_keys(secret: str) -> tuple[bytes, bytes]:
    """CURVE never sends the server's public key, so only a holder of the secret can greet it."""
    seed = hashlib.scrypt(secret.encode(), salt=b"spectre link", n=1 << 14, r=8, p=1, dklen=32)
    private = z85.encode(seed)
    return zmq.curve_public(private), private


def _drain(socket: zmq.Socket) -> list[list[bytes]]:
    messages: list[list[bytes]] = []
    while len(messages) < _FRAMES_PER_TURN and int(socket.get(zmq.EVENTS)) & zmq.POLLIN:
        messages.append(socket.recv_multipart(zmq.NOBLOCK))
    return messages
