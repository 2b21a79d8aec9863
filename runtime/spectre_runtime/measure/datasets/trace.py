"""A trace of arrival times and lengths, as Azure, Mooncake and BurstGPT publish them."""

import heapq
import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.datasets import columns
from spectre_runtime.measure.datasets.data_file import DataFile, open_data
from spectre_runtime.measure.datasets.rows import (
    BadRow,
    list_in_cell,
    row_category,
    row_fields,
    text_columns,
)
from spectre_runtime.measure.load import MAX_REQUESTS

TIME_UNITS = {"s": 1.0, "ms": 0.001, "us": 1e-6, "ns": 1e-9}
MAX_TOKENS = 2**24
MOONCAKE_BLOCK_TOKENS = 512

_NEEDED_COLUMNS = {
    "timestamp": columns.TIME_COLUMNS,
    "input_tokens": columns.INPUT_LENGTH_COLUMNS,
    "output_tokens": columns.OUTPUT_LENGTH_COLUMNS,
}
# A time that is a plain number has its publisher's unit, known by the name of the input column.
_PUBLISHED_UNITS = {"inputlength": TIME_UNITS["ms"], "requesttokens": TIME_UNITS["s"]}
_WHOLE_NUMBER = re.compile(r"(\d{1,20})(\.0{1,2})?")  # 1.000 may be a thousand
_EXPONENT_FORM = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")
# As spreadsheets write them: 1,374 or 1 374; 0,5; 16.11.2023
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
_DOTTED_DATE = re.compile(r"^(\d\d)\.(\d\d)\.(\d{4})")


class TraceRequest(NamedTuple):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()  # requests whose first blocks are equal share that prefix
    category: str | None = None


@dataclass(frozen=True, kw_only=True)
class TraceWindow:
    """Which part of a trace to replay. Times are the trace's own."""

    start_s: float = 0.0  # after the file's first row
    seconds: float | None = None
    limit: int = MAX_REQUESTS
    time_unit: str | None = None
    category_column: str | None = None


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    requests: list[TraceRequest]  # by arrival, the first at 0
    skipped: int  # rows in the window with no input or no output: failed requests
    goes_on: bool  # the limit on requests left some out

    def block_tokens(self) -> int:
        """Mooncake's size, or the smaller power of two with which the blocks cover every prompt."""
        needed = (math.ceil(r.input_tokens / len(r.blocks)) for r in self.requests if r.blocks)
        largest = max(needed, default=MOONCAKE_BLOCK_TOKENS)
        return min(MOONCAKE_BLOCK_TOKENS, 1 << (largest - 1).bit_length())

    def shared_prefix(self) -> float:
        """The share of input tokens that repeat another request's.

        In sorted order, a request shares no more with any earlier one than with its neighbour.
        So no set of all blocks is needed, which would be ten times the size of the file.
        """
        ordered = sorted((r for r in self.requests if r.blocks), key=attrgetter("blocks"))
        size, shared = self.block_tokens(), 0
        for one, other in pairwise(ordered):
            pairs = enumerate(zip(one.blocks, other.blocks, strict=False))
            blocks = next((n for n, (a, b) in pairs if a != b), len(one.blocks))
            shared += min(blocks * size, one.input_tokens, other.input_tokens)
        return shared / sum(request.input_tokens for request in self.requests)


def is_trace(file: DataFile) -> bool:
    """Whether it has lengths and no prompts."""
    keys = row_fields(file.first_row).keys()
    if keys & columns.REQUEST_COLUMNS or not keys & columns.LENGTH_COLUMNS:
        return False
    return bool(keys & columns.TIME_COLUMNS) or not text_columns(file.first_row)


def read_trace(path: Path, window: TraceWindow) -> Trace:
    with open_data(path, "--trace") as file:
        return trace_from(file, window)


def trace_from(file: DataFile, window: TraceWindow) -> Trace:
    """Holds at most `MAX_REQUESTS` rows, and stops there if they came in order of time."""
    failed_at: list[float] = []
    usable = _usable_requests(file, window, failed_at)
    earliest = heapq.nsmallest(window.limit + 1, usable, key=attrgetter("arrival_s"))
    if not earliest:
        remedy = "Lower --trace-start" if window.start_s else "Each needs input and output tokens"
        raise UsageError(f"{file.name} holds no request to replay. {remedy}.")
    origin = earliest[0].arrival_s
    end = origin + (window.seconds or math.inf)
    within = [request for request in earliest if request.arrival_s < end]
    if goes_on := len(within) > window.limit:
        end = within.pop().arrival_s
    requests = [r._replace(arrival_s=round(r.arrival_s - origin, 6)) for r in within]
    return Trace(file.name, file.format, requests, sum(t < end for t in failed_at), goes_on)


def _usable_requests(
    file: DataFile, window: TraceWindow, failed_at: list[float]
) -> Iterator[TraceRequest]:
    first, latest, in_order, count = None, -math.inf, True, 0
    for request in _requests(file, window):
        first = request.arrival_s if first is None else first
        in_order, latest = in_order and request.arrival_s >= latest, request.arrival_s
        if window.start_s and request.arrival_s - first < window.start_s:
            continue
        if request.input_tokens and request.output_tokens:
            yield request
            count += 1
        elif len(failed_at) < MAX_REQUESTS:
            failed_at.append(request.arrival_s)
        if in_order and count > MAX_REQUESTS:
            return


def _requests(file: DataFile, window: TraceWindow) -> Iterator[TraceRequest]:
    remedy = "A trace needs timestamp, input_tokens and output_tokens"
    time, inputs, outputs = (
        file.find_column(keys, f'such as "{name}"', remedy)
        for name, keys in _NEEDED_COLUMNS.items()
    )
    file.require_column(window.category_column, "--category-column")
    unit = TIME_UNITS.get(window.time_unit or "") or columns.TIME_COLUMNS[time]
    seconds = _time_parser(file, file.columns[time], unit, _PUBLISHED_UNITS.get(inputs))
    for fields in map(row_fields, file):
        yield TraceRequest(
            seconds(fields.get(time, "")),
            _tokens(fields.get(inputs, ""), file.columns[inputs]),
            _tokens(fields.get(outputs, ""), file.columns[outputs]),
            _blocks(fields.get("hashids", "")),
            row_category(fields, window.category_column),
        )


def _time_parser(
    file: DataFile, column: str, stated_unit: float | None, published_unit: float | None
) -> Callable[[object], float]:
    """The first row decides between dates and numbers, and shows the unit of Unix times."""
    first = _number_or_date(file.first_row[column])
    if stated_unit is None and isinstance(first, float):
        # Unix times from 2001 to 2096
        stated_unit = next((u for u in TIME_UNITS.values() if 1e9 <= first * u < 4e9), None)
    unit = stated_unit or published_unit
    # Mooncake's milliseconds are whole. Other traces use its column names with seconds.
    assumes_ms = stated_unit is None and unit == TIME_UNITS["ms"]

    def seconds(value: object) -> float:
        time = _number_or_date(value)
        if time is None or type(time) is not type(first):
            raise BadRow(
                f'"{column}" is {str(value)!r:.40}',
                "Write all times as numbers such as 12.5, "
                "or all as dates such as 2024-05-10 18:17:03.979",
            )
        if isinstance(time, datetime):
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        if unit is None or (assumes_ms and not time.is_integer()):
            problem = f'"{column}" is {value}, which may be seconds or milliseconds'
            raise BadRow(problem, "Pass --trace-time-unit s or --trace-time-unit ms")
        return time * unit

    return seconds


def _number_or_date(value: object) -> float | datetime | None:
    text = str(value).strip()
    if _DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text):
        text = text.replace(",", ".")
    with suppress(ValueError):
        return float(text) if abs(float(text)) < 1e20 else None  # not NaN either
    with suppress(ValueError):
        text = _DOTTED_DATE.sub(r"\3-\2-\1", text).replace("/", "-")
        return datetime.fromisoformat(text.removesuffix(" UTC"))
    return None


def _tokens(value: object, column: str) -> int:
    text = str(value).strip()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    is_number = _WHOLE_NUMBER.fullmatch(text) or _EXPONENT_FORM.fullmatch(text)
    if not is_number or float(text) > MAX_TOKENS:
        remedy = f"Write a whole number up to {MAX_TOKENS}, with no separators"
        raise BadRow(f'"{column}" is {text!r:.40}', remedy)
    return int(float(text))


def _blocks(value: object) -> Sequence[int]:
    """Eight bytes for each, where a tuple of ints would take forty."""
    if isinstance(value, str) and not value.strip():
        return ()
    ids = list_in_cell(value, "hash_ids")
    return array("Q", [(each if type(each) is int else _block_id(each)) % 2**64 for each in ids])


def _block_id(value: object) -> int:
    if match := _WHOLE_NUMBER.fullmatch(str(value)):
        return int(match[1])
    raise BadRow('"hash_ids" is not a list of whole numbers')
