"""Recordings: a header line, then one snapshot a line, as JSON.

Snapshots repeat their recent rounds and events. A recording keeps each of those once.
"""

import io
from collections.abc import Generator, Iterator
from pathlib import Path

import msgspec

from spectre_runtime.encoding import text_encoding
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.deduplication import SnapshotDeduplicator
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, decode_snapshot

__all__ = [
    "FORMAT",
    "MAX_LINE_CHARS",
    "MAX_RECORDING_BYTES",
    "VERSION",
    "Recording",
    "RecordingWriter",
]

FORMAT = "spectre-recording"
VERSION = 1
MAX_LINE_CHARS = 1 << 20
MAX_RECORDING_BYTES = 4 << 30


class _Header(msgspec.Struct):
    format: str
    version: int


class RecordingWriter:
    def __init__(self, path: Path, max_bytes: int = MAX_RECORDING_BYTES) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._written = 0
        self._deduplicator = SnapshotDeduplicator()
        try:
            # Unbuffered, so that a killed monitor loses nothing.
            self._file = path.open("xb", buffering=0)
        except FileExistsError:
            raise UsageError(f"{path} exists already. Record to a new file.") from None
        except OSError as error:
            raise UsageError(
                f"Cannot record to {path}: {error.strerror}. Choose another place."
            ) from None

    def write(self, snapshot: AnySnapshot) -> None:
        header = [] if self._written else [_Header(FORMAT, VERSION)]
        data = msgspec.json.Encoder().encode_lines([*header, self._deduplicator.trim(snapshot)])
        if self._written + len(data) > self._max_bytes:
            raise SpectreError(
                f"Recording stopped: {self.path} is at its limit of "
                f"{self._max_bytes / (1 << 30):g} GiB. Record to a new file."
            )
        try:
            while data:
                count = self._file.write(data)
                self._written, data = self._written + count, data[count:]
        except OSError as error:
            raise SpectreError(
                f"Recording stopped: cannot write {self.path}: {error.strerror}. "
                "What it holds so far still plays."
            ) from None

    def close(self) -> None:
        self._file.close()
        if not self._written:
            # It would not play, and it would stand in the way of the next try.
            self.path.unlink(missing_ok=True)


class Recording:
    """Yields a file's snapshots once, a line at a time, so that any length fits in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.flaw: str | None = None  # why it ended early, once it has
        self._lines = self._numbered_lines(_open_text(path))
        try:
            self._check_header()
            self._first = self._next()
            if self._first is None:
                cause = f": {self.flaw}" if self.flaw else ""
                raise UsageError(f"{path} holds no whole snapshot{cause}. Record it again.")
        except UsageError:
            self._lines.close()
            raise

    def __iter__(self) -> Iterator[AnySnapshot]:
        snapshot, self._first = self._first, None
        while snapshot is not None:
            yield snapshot
            snapshot = self._next()

    def _check_header(self) -> None:
        _, line = next(self._lines, (0, ""))
        try:
            header = msgspec.json.decode(line, type=_Header, strict=False)
        except msgspec.DecodeError:
            header = None
        if header is None or header.format != FORMAT:
            raise UsageError(
                f"{self.path} is not a spectre recording. "
                "Make one with `spectre monitor --record FILE`."
            )
        if header.version != VERSION:
            raise UsageError(
                f"{self.path} is a recording of version {header.version}, and this spectre reads "
                f"version {VERSION}. Play it with the release that recorded it."
            )

    def _next(self) -> AnySnapshot | None:
        number, line = next(self._lines, (0, ""))
        if not line:
            return None
        try:
            return decode_snapshot(line, strict=False)
        except msgspec.DecodeError as error:
            whole = line.endswith("\n")
            self.flaw = f"line {number} is " + (f"damaged ({error})" if whole else "cut short")
            self._lines.close()
            return None

    def _numbered_lines(self, file: io.TextIOWrapper) -> Generator[tuple[int, str], None, None]:
        with file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    self.flaw = f"line {number} is over the limit of {MAX_LINE_CHARS} characters"
                    return
                if line.strip():
                    yield number, line


def _open_text(path: Path) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
        start = file.peek(2)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return io.TextIOWrapper(file, text_encoding(start), errors="replace")
