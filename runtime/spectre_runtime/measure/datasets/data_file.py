"""The rows of a dataset or a trace, whatever container holds them."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.datasets.table_rows import find_layout, table_rows
from spectre_runtime.measure.datasets.text_rows import BadLine, json_rows, text_chunks, text_lines

MAX_ROWS = 100_000_000
PLAIN_LINES = "plain lines"

Rows = Iterator[tuple[int, object]]  # each with its line, or in Parquet its number

_OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{|"|\]\s*$))')
_OTHER_FILES = {
    b"PK\x03\x04": "is a zip archive or a workbook, not a text file. Unpack it, or save it as CSV.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip.",
    b"BZh91AY": "is compressed with bzip2. Unpack it, or use gzip.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


@dataclass(frozen=True)
class DataFile:
    name: str
    format: str
    first_row: object  # None if there is no row
    rows: Rows  # from the first on; they can be read once

    def place(self, number: int) -> str:
        return f"{'row' if self.format == 'Parquet' else 'line'} {number}"


@contextmanager
def open_data(
    path: Path, column: str | None = None, option: str = "--dataset"
) -> Iterator[DataFile]:
    """`column` helps to find a table's header. The file may be a pipe."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            format, rows = _read(path, file, column)
            first = next(rows, None)
            rows = _bounded(path, chain([first] if first else [], rows))
            yield DataFile(str(path), format, first[1] if first else None, rows)
    except BadLine as error:
        raise UsageError(f"{path}, line {error.line}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot read {path} ({error.strerror or error}). Check {option}."
        ) from None


def _read(
    path: Path, file: io.BufferedReader | gzip.GzipFile, column: str | None
) -> tuple[str, Rows]:
    magic = file.peek(32)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    for opening, problem in _OTHER_FILES.items():
        if magic.startswith(opening):
            raise UsageError(f"{path} {problem}")
    if magic.startswith(b"PAR1\x15") or suffix == ".parquet":
        from spectre_runtime.measure.datasets.parquet_rows import parquet_rows

        return "Parquet", parquet_rows(file)

    rest = text_chunks(file)
    start = next(rest)
    chunks = chain([start], rest)
    named_as_table = suffix in (".csv", ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or _OPENS_AS_JSON.match(start):
        return "JSON", json_rows(chunks)
    if layout := find_layout(start, named_as_table, column):
        return "TSV" if layout.separator == "\t" else "CSV", table_rows(text_lines(chunks), layout)
    lines = enumerate(map(str.strip, text_lines(chunks)), 1)
    return PLAIN_LINES, ((number, line) for number, line in lines if line)


def _bounded(path: Path, rows: Rows) -> Rows:
    for count, row in enumerate(rows, 1):
        if count > MAX_ROWS:
            raise UsageError(f"{path} has over {MAX_ROWS:,} rows. Use a part of it.")
        yield row
