"""When a made-up GPU is busy. Processes that share the GPU share this file."""

import fcntl
import mmap
import struct
from pathlib import Path

_BUSY_UNTIL = struct.Struct("d")


class Timeline:
    def __init__(self, folder):
        self._file = Path(folder, "timeline").open("a+b")  # noqa: SIM115
        self._file.truncate(_BUSY_UNTIL.size)
        self._state = mmap.mmap(self._file.fileno(), _BUSY_UNTIL.size)

    def enqueue(self, launched, seconds):
        """Returns when this work ends. Work runs in the order of its launches."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        ends = max(launched, *_BUSY_UNTIL.unpack(self._state)) + seconds
        _BUSY_UNTIL.pack_into(self._state, 0, ends)
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        return ends
