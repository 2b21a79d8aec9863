"""Log files: bounded in size, and without secrets or noise."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

FILE_LIMIT_BYTES = 8 * 2**20  # a log is this file and the one before it
LINE_LIMIT_BYTES = 16 * 2**10
SUPERVISOR = "supervisor"

_PROBES = r'"GET /(ready|health|metrics|spectre/\w+) HTTP/[\d.]+" (200|503)'
_WARNING_SOURCE = r"^ *warnings\.warn\($"  # the second line of a Python warning
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_UNUSED_DEVICES = (
    r"Triton is not supported on current platform|Only CUDA.* support .* currently"
    r"|Can't initialize NVML|No CUDA runtime is found|CUDA is not available"
    r"|Cannot detect CUDA architecture|Ignore import error when loading|Disable \w+ CUDA graph"
    r"|only intel amx backend and arm64 are supported"
)


def log_path(run_dir: Path, name: str) -> Path:
    return run_dir / f"{name}.log"


class Log:
    def __init__(
        self, path: Path, secrets: Iterable[str | None] = (), on_cpu: bool = False
    ) -> None:
        self.path = path
        self._secrets = [secret for secret in secrets if secret]
        self._noise = re.compile("|".join([_PROBES, _WARNING_SOURCE, *[_UNUSED_DEVICES] * on_cpu]))

    def write(self, line: str) -> str | None:
        """Append a line, and return it as it was kept."""
        line = _COLOUR.sub("", line).rstrip()
        line = line.rpartition("\r")[2]  # of a progress bar, only its last state
        if not line or self._noise.search(line):
            return None
        for secret in self._secrets:
            line = line.replace(secret, "<redacted>")
        with suppress(OSError):  # a full disk loses the line, and nothing else
            with self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(line + "\n")
                full = file.tell() >= FILE_LIMIT_BYTES
            if full:
                os.replace(self.path, _previous(self.path))
        return line


class LogReader:
    """Reads a log from its last lines on, across rotations."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode: int | None = None
        self._offset = 0

    def tail(self, count: int) -> list[str]:
        lines = self._read(_previous(self.path)) + self.new_lines()
        return lines[-count:] if count else []

    def new_lines(self) -> list[str]:
        return self._read(_previous(self.path), resume_only=True) + self._read(self.path)

    def _read(self, path: Path, resume_only: bool = False) -> list[str]:
        try:
            with path.open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                if inode != self._inode:
                    if resume_only:
                        return []
                    # Only a log that spectre does not write can be longer.
                    unread = os.fstat(file.fileno()).st_size - 2 * FILE_LIMIT_BYTES
                    self._inode, self._offset = inode, max(0, unread)
                if self._offset > os.fstat(file.fileno()).st_size:  # it was truncated
                    self._offset = 0
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return []
        self._offset += len(whole + newline)
        return whole.decode(errors="replace").split("\n") if newline else []


def _previous(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")
