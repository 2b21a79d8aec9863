"""Closes single connections of a ZMQ ROUTER, for which ZMQ has no call.

Its own heartbeats would close silent ones, but libzmq 4.3.5 aborts the process if a heartbeat is
due on a connection whose peer filled the queue and left.
"""

import os
import socket
import time
from contextlib import suppress

import zmq


class RouterConnections:
    def __init__(self, address: str) -> None:
        self._address = address
        self._descriptors: dict[bytes, int] = {}  # by sender
        self._heard: dict[bytes, float] = {}

    def heard(self, sender: bytes, frame: zmq.Frame) -> None:
        if sender not in self._heard:
            descriptor = frame.get(zmq.SRCFD)
            self._descriptors = {s: d for s, d in self._descriptors.items() if d != descriptor}
            self._descriptors[sender] = descriptor
        self._heard[sender] = time.monotonic()

    def close_silent(self, since: float) -> None:
        for sender in [sender for sender, heard in self._heard.items() if heard < since]:
            del self._heard[sender]
            if (descriptor := self._descriptors.pop(sender, None)) is not None:
                with suppress(OSError):  # ZMQ has closed it already
                    self._shut_down(descriptor)

    def _shut_down(self, descriptor: int) -> None:
        """ZMQ then sees the connection end, and closes the descriptor itself."""
        copy = os.dup(descriptor)
        try:
            stream = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            raise
        with stream:
            if self._is_ours(stream):  # else its number has gone to something else
                stream.shutdown(socket.SHUT_RDWR)

    def _is_ours(self, stream: socket.socket) -> bool:
        name = stream.getsockname()
        if stream.family == socket.AF_UNIX:
            return self._address == "ipc://" + os.fsdecode(name).replace("\0", "@")
        return self._address.startswith("tcp://") and self._address.endswith(f":{name[1]}")
