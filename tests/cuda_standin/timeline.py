"""When a made-up GPU is busy. Processes that share the GPU share this file."""

import fcntl
import mmap
import struct
import time
from pathlib import Path

_STATE = struct.Struct("dd")  # the time at which it runs out of work, and the seconds of all work


class Timeline:
    def __init__(self, folder, gpu):
        self._file = Path(folder, f"gpu{gpu}").open("a+b")  # noqa: SIM115
        self._file.truncate(_STATE.size)
        self._state = mmap.mmap(self._file.fileno(), _STATE.size)

    def enqueue(self, launched, seconds):
        """Returns when this work ends. Work runs in the order of its launches."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        busy_until, busy = _STATE.unpack(self._state)
        ends = max(launched, busy_until) + seconds
        _STATE.pack_into(self._state, 0, ends, busy + seconds)
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        return ends

    def busy_seconds(self):
        busy_until, busy = _STATE.unpack(self._state)
        return busy - max(0.0, busy_until - time.monotonic())
