"""Recordings: a header line, then one snapshot a line, as JSON.

Snapshots repeat their recent rounds and events. A recording keeps each of those once.
"""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from spectre_runtime.encoding import text_encoding
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, decode_snapshot
from spectre_runtime.telemetry.snapshot import Snapshot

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
        self._last: AnySnapshot | None = None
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
        data = msgspec.json.Encoder().encode_lines([*header, _news(snapshot, self._last)])
        self._last = snapshot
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
        self._snapshots = self._read()
        self._first = next(self._snapshots, None)  # so that a wrong file is refused at once
        if self._first is None:
            cause = f": {self.flaw}" if self.flaw else ""
            raise UsageError(f"{path} holds no whole snapshot{cause}. Record it again.")

    def __iter__(self) -> Iterator[AnySnapshot]:
        first, self._first = self._first, None
        return chain([first] if first else [], self._snapshots)

    def _read(self) -> Iterator[AnySnapshot]:
        with _open_text(self.path) as file:
            numbered = enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1)
            lines = ((n, s) for n, s in numbered if s.strip() or len(s) > MAX_LINE_CHARS)
            self._check_header(next(lines, (0, ""))[1])
            for number, line in lines:
                if len(line) > MAX_LINE_CHARS:
                    self.flaw = f"line {number} is over the limit of {MAX_LINE_CHARS} characters"
                    return
                try:
                    yield decode_snapshot(line, strict=False)
                except msgspec.DecodeError as error:
                    damage = f"damaged ({error})" if line.endswith("\n") else "cut short"
                    self.flaw = f"line {number} is {damage}"
                    return

    def _check_header(self, line: str) -> None:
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


def _news(now: AnySnapshot, before: AnySnapshot | None) -> AnySnapshot:
    """`now` without the rounds and events that `before` held."""
    if before is None:
        return now
    now = replace(now, events=[event for event in now.events if event not in before.events])
    if isinstance(now, Snapshot) and isinstance(before, Snapshot) and now.started == before.started:
        last = max((each.number for each in before.recent_rounds), default=-1)
        now.recent_rounds = [each for each in now.recent_rounds if each.number > last]
    return now


def _open_text(path: Path) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
        start = file.peek(2)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return io.TextIOWrapper(file, text_encoding(start), errors="replace")
