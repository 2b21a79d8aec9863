"""Parquet, a batch of rows at a time. pyarrow is slow to import, so import this only for use."""

import io
from collections.abc import Iterator

import pyarrow.parquet

BATCH_ROWS = 256
BUFFER_BYTES = 2**20


class BadParquet(OSError):
    """The file is cut short or damaged."""


def parquet_rows(file: io.BufferedIOBase) -> Iterator[tuple[int, object]]:
    """Each row with its number, from 1."""
    try:
        # Without these options a whole row group is read at once, and that may be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
        batches = table.iter_batches(BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate(map(_without_nulls, rows), 1)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise BadParquet(f"not a whole Parquet file: {error}") from None


def _without_nulls(value: object) -> object:
    """Parquet gives each message every field that any message has."""
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
