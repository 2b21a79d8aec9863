"""When each worker's passes ran and its frames left and arrived, in files that outlive it."""

import mmap
import struct
from enum import IntEnum
from pathlib import Path

_RECORD = struct.Struct("dd")
_MOST_RECORDS = 1 << 20


class Moment(IntEnum):
    PASS_BEGINS = 1
    PASS_ENDS = 2
    SENT = 3
    RECEIVED = 4


class Trace:
    def __init__(self, folder, role):
        with Path(folder, f"{role}.trace").open("a+b") as file:
            file.truncate(_MOST_RECORDS * _RECORD.size)
            self._records = mmap.mmap(file.fileno(), 0)
        self._count = 0

    def note(self, moment, time):
        if self._count < _MOST_RECORDS:
            _RECORD.pack_into(self._records, self._count * _RECORD.size, time, moment)
            self._count += 1

    def between(self, start, end):
        """(time, moment), in order of time."""
        records = _RECORD.iter_unpack(self._records)
        return sorted((time, Moment(kind)) for time, kind in records if start <= time <= end)
