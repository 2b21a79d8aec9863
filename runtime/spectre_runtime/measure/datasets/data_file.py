"""The rows of a dataset or a trace, one at a time, so that memory does not grow with the file."""

import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO, cast

from spectre_runtime.encoding import text_encoding
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.datasets.columns import column_key, quoted_names
from spectre_runtime.measure.datasets.rows import MAX_ROW_CHARS, BadRow
from spectre_runtime.measure.datasets.table import find_layout, table_rows

MAX_ROWS = 100_000_000
CHUNK_CHARS = 2**20
PLAIN_LINES = "plain lines"

NumberedRows = Iterator[tuple[int | str, object]]  # each with its line, or in Parquet its number

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{|"|\]\s*$))')
_AFTER_GAP = re.compile(r"[^\s,\]\ufeff]|\Z")  # skips what may stand between rows
_LONGEST_JSON_TOKEN = len("\\ud83d\\ude00")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # surrogateescape puts undecodable bytes in this range
_OTHER_FILES = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip.",
    b"BZh91AY": "is compressed with bzip2. Unpack it, or use gzip.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


class DataFile:
    def __init__(self, name: str, format: str, rows: NumberedRows) -> None:
        self.name, self.format = name, format
        if (first := next(rows, None)) is None:
            raise UsageError(f"{name} holds no prompts or requests. Add some, or use another file.")
        self._rows, (self._number, row) = chain([first], rows), first
        self.first_row = row if isinstance(row, dict) else {}
        self.columns = {column_key(column): column for column in self.first_row}

    def __iter__(self) -> Iterator[object]:
        """The rows can be read once, since the file may be a pipe."""
        for count, (number, row) in enumerate(self._rows, 1):
            self._number = number
            if count > MAX_ROWS:
                raise UsageError(f"{self.name} has over {MAX_ROWS:,} rows. Use a part of it.")
            yield row

    @property
    def place(self) -> str:
        """Of the row that was read last."""
        return f"{'row' if self.format == 'Parquet' else 'line'} {self._number}"

    def find_column(self, keys: Iterable[str], wanted: str, remedy: str) -> str:
        if key := next(filter(self.columns.__contains__, keys), None):
            return key
        listed = quoted_names(self.first_row) or "none"
        raise UsageError(f"{self.name} has no column {wanted}. Its columns: {listed}. {remedy}.")

    def require_column(self, name: str | None, option: str) -> None:
        if name:
            self.find_column([column_key(name)], f'"{name}"', f"Check {option}")


@contextmanager
def open_data(path: Path, option: str, column: str | None = None) -> Iterator[DataFile]:
    """A `BadRow` in the block is reported with its place. `column` helps to find a header."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            data = DataFile(str(path), *_format_and_rows(path, file, column))
            yield data
    except BadRow as error:
        place = f"line {error.line}" if error.line else data.place
        raise UsageError(f"{path}, {place}: {error}. {error.remedy}.") from None
    except (
        EOFError,
        zlib.error,
        gzip.BadGzipFile,
        zipfile.BadZipFile,
        UnicodeDecodeError,
    ) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot read {path} ({cause}). Check {option}.") from None


def _format_and_rows(
    path: Path, file: io.BufferedReader | gzip.GzipFile, column: str | None
) -> tuple[str, NumberedRows]:
    magic = file.peek(32)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    for opening, problem in _OTHER_FILES.items():
        if magic.startswith(opening):
            raise UsageError(f"{path} {problem}")
    if magic.startswith(b"PK\x03\x04"):
        return "zipped JSON", _zipped_rows(path, file)
    if magic.startswith(b"PAR1\x15") or suffix == ".parquet":
        return "Parquet", _parquet_rows(file)
    text = io.TextIOWrapper(file, text_encoding(magic), errors="surrogateescape")
    start = _require_text(text.read(CHUNK_CHARS), 1)
    if suffix in _JSON_SUFFIXES or _OPENS_AS_JSON.match(start):
        return "JSON", _json_rows(start, text)
    start += text.readline(MAX_ROW_CHARS)
    lines = _lines(start, text)
    if layout := find_layout(start, suffix in (".csv", ".tsv"), column):
        return "TSV" if layout.separator == "\t" else "CSV", table_rows(lines, layout)
    return PLAIN_LINES, ((n, line) for n, line in enumerate(map(str.strip, lines), 1) if line)


def _lines(start: str, rest: TextIO) -> Iterator[str]:
    later = iter(lambda: rest.readline(MAX_ROW_CHARS + 1), "")
    for number, line in enumerate(chain(io.StringIO(start), later), 1):
        if len(line) > MAX_ROW_CHARS:
            raise _too_long(number)
        yield _require_text(line, number)


def _json_rows(text: str, rest: TextIO) -> NumberedRows:
    """From one array, or values one after another. `json.load` would hold the whole file."""
    if in_array := text.lstrip().startswith("["):
        text = text.replace("[", " ", 1)
    decoder, line, end = json.JSONDecoder(), 1, 0
    while match := _AFTER_GAP.search(text, end):
        start = match.start()
        line += text.count("\n", end, start)
        in_array = in_array and "]" not in text[end:start]
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            text, end = text[start:], 0
            if _needs_more_text(error):
                if len(text) >= MAX_ROW_CHARS:
                    raise _too_long(line) from None
                # Doubling keeps a long row from being parsed again for every chunk.
                if more := rest.read(min(max(CHUNK_CHARS, len(text)), MAX_ROW_CHARS - len(text))):
                    text = _require_text(text + more, line)
                    continue
            if not text:
                break
            cause = getattr(error, "msg", str(error)).removesuffix(" at")
            raise BadRow(f"the row is not valid JSON ({cause})", line=line) from None
        yield line, row
        line += text.count("\n", start, end)
    if in_array:
        raise BadRow("the list never closes", "Check whether the file is cut short", line)


def _needs_more_text(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= _LONGEST_JSON_TOKEN
    )


def _require_text(text: str, line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        raise BadRow("not UTF-8 text, or a NUL byte", "Save the file as UTF-8", line)
    return text


def _too_long(line: int) -> BadRow:
    return BadRow(f"the row is over {MAX_ROW_CHARS:,} characters", "Shorten or remove it", line)


def _zipped_rows(path: Path, file: io.BufferedIOBase) -> NumberedRows:
    """Of every JSON file in the archive, in the order of their names."""
    if not file.seekable():
        raise UsageError(f"{path} is a zip archive, which cannot come from a pipe. Give its path.")
    with zipfile.ZipFile(file) as archive:
        # macOS adds a hidden twin of each file.
        names = [name for name in archive.namelist() if not Path(name).name.startswith(".")]
        if not (names := [name for name in names if name.lower().endswith(_JSON_SUFFIXES)]):
            raise UsageError(
                f"{path} is a workbook, or a zip with no JSON. Save it as CSV, or unpack it."
            )
        for name in sorted(names):
            try:
                member = archive.open(name)
            except RuntimeError as error:  # a password, or an unknown compression
                raise UsageError(f"Cannot read {path} ({error}). Unpack it.") from None
            encoding = text_encoding(cast(zipfile.ZipExtFile, member).peek(2))
            with io.TextIOWrapper(member, encoding, errors="surrogateescape") as text:
                try:
                    for line, row in _json_rows(_require_text(text.read(CHUNK_CHARS), 1), text):
                        yield f"{line} of {name}", row
                except BadRow as error:
                    raise BadRow(str(error), error.remedy, f"{error.line} of {name}") from None


def _parquet_rows(file: io.BufferedIOBase) -> NumberedRows:
    import pyarrow.parquet  # slow to import

    try:
        # Without these options a whole row group is read at once, and that may be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate(map(_without_nulls, rows), 1)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise OSError(f"not a whole Parquet file: {error}") from None


def _without_nulls(value: object) -> object:
    """Parquet gives each message every field that any message has."""
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
