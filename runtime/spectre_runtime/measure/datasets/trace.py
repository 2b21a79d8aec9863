"""A trace of arrival times and lengths, as Azure, Mooncake and BurstGPT publish them."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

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

# A time that is a plain number has its publisher's unit, known by the name of the input column.
_PUBLISHED_UNITS = {"inputlength": TIME_UNITS["ms"], "requesttokens": TIME_UNITS["s"]}
_UNIX_TIMES = (1e9, 4e9)  # from 2001 to 2096
_WHOLE_NUMBER = re.compile(r"\d{1,20}(\.0{1,2})?")  # 1.000 may be a thousand
_EXPONENT_FORM = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")


class TraceRequest(NamedTuple):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # requests whose first blocks are equal share that prefix
    category: str | None = None


@dataclass(frozen=True, kw_only=True)
class TraceWindow:
    """Which part of a trace to replay. Times are the trace's own."""

    start_s: float = 0.0  # after the file's first row
    seconds: float | None = None
    limit: int = MAX_REQUESTS
    time_unit: str | None = None
    category_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trace:
    name: str
    format: str
    requests: list[TraceRequest]  # by arrival, the first at 0
    skipped: int = 0  # rows in the window with no input or no output: failed requests
    goes_on: bool = False  # the limit on requests left some out
    block_tokens: int = MOONCAKE_BLOCK_TOKENS


def is_trace(file: DataFile) -> bool:
    """Whether it has lengths and no prompts."""
    keys = set(row_fields(file.first_row)) if isinstance(file.first_row, dict) else set()
    if not keys.isdisjoint(("body", *columns.PROMPT_COLUMNS, *columns.QUESTION_COLUMNS)):
        return False
    has_lengths = not keys.isdisjoint(columns.INPUT_LENGTH_COLUMNS + columns.OUTPUT_LENGTH_COLUMNS)
    has_times = not keys.isdisjoint(columns.TIME_COLUMNS)
    return has_lengths and (has_times or not text_columns(file.first_row))


def read_trace(path: Path, window: TraceWindow | None = None) -> Trace:
    with open_data(path, option="--trace") as file:
        return trace_from(file, window or TraceWindow())


def trace_from(file: DataFile, window: TraceWindow) -> Trace:
    """Holds at most `MAX_REQUESTS` rows, and stops there if they came in order of time."""
    failed_at: list[float] = []
    usable = _usable(_requests(file, window), window, failed_at)
    earliest = heapq.nsmallest(window.limit + 1, usable, key=lambda request: request.arrival_s)
    if not earliest:
        remedy = "Lower --trace-start" if window.start_s else "Each needs input and output tokens"
        raise UsageError(f"{file.name} holds no request to replay. {remedy}.")
    origin = earliest[0].arrival_s
    end = origin + (window.seconds or math.inf)
    within = [request for request in earliest if request.arrival_s < end]
    if goes_on := len(within) > window.limit:
        end = within.pop().arrival_s
    return Trace(
        name=file.name,
        format=file.format,
        requests=[r._replace(arrival_s=round(r.arrival_s - origin, 6)) for r in within],
        skipped=sum(time < end for time in failed_at),
        goes_on=goes_on,
        block_tokens=_block_tokens(within),
    )


def _usable(
    requests: Iterable[TraceRequest], window: TraceWindow, failed_at: list[float]
) -> Iterator[TraceRequest]:
    first, latest, in_order, count = None, -math.inf, True, 0
    for request in requests:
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
    parser = None
    for number, row in file.rows:
        try:
            parser = parser or _RowParser(file.name, row, window)
            yield parser.parse(row_fields(row))
        except BadRow as error:
            raise UsageError(f"{file.name}, {file.place(number)}: {error}.") from None


class _RowParser:
    """Takes the columns and the unit of time from the first row."""

    def __init__(self, name: str, row: object, window: TraceWindow) -> None:
        self._names = {columns.column_key(n): n for n in row} if isinstance(row, dict) else {}
        self._category = window.category_column
        wanted = {
            "timestamp": columns.TIME_COLUMNS,
            "input_tokens": columns.INPUT_LENGTH_COLUMNS,
            "output_tokens": columns.OUTPUT_LENGTH_COLUMNS,
            **({self._category: [columns.column_key(self._category)]} if self._category else {}),
        }
        found = []
        for label, keys in wanted.items():
            if (key := next((key for key in keys if key in self._names), None)) is None:
                listed = ", ".join(f'"{each:.40}"' for each in list(self._names.values())[:40])
                raise UsageError(
                    f'{name} has no column such as "{label}". Its columns: {listed or "none"}. '
                    "A trace needs timestamp, input_tokens and output_tokens."
                )
            found.append(key)
        self._time, self._input, self._output = found[:3]
        self._unit = TIME_UNITS.get(window.time_unit or "") or columns.TIME_COLUMNS[self._time]
        self._assumes_ms = False
        self._has_dates: bool | None = None

    def parse(self, fields: dict[str, Any]) -> TraceRequest:
        return TraceRequest(
            self._seconds(fields.get(self._time)),
            self._tokens(fields, self._input),
            self._tokens(fields, self._output),
            _blocks(fields.get("hashids")),
            row_category(fields, self._category),
        )

    def _tokens(self, fields: dict[str, Any], key: str) -> int:
        text = str(fields.get(key, "")).strip()
        is_number = _WHOLE_NUMBER.fullmatch(text) or _EXPONENT_FORM.fullmatch(text)
        if not is_number or float(text) > MAX_TOKENS:
            raise BadRow(
                f'"{self._names[key]}" is {text!r:.40}. '
                f"Write a whole number up to {MAX_TOKENS}, with no separators"
            )
        return int(float(text))

    def _seconds(self, value: object) -> float:
        time = _number_or_date(value)
        is_date = isinstance(time, datetime)
        if time is None or self._has_dates not in (None, is_date):
            raise BadRow(
                f'"{self._names[self._time]}" is {str(value or "")!r:.40}. Write all times as '
                "numbers such as 12.5, or all as dates such as 2024-05-10 18:17:03.979"
            )
        self._has_dates = is_date
        if isinstance(time, datetime):
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        self._unit = self._unit or self._infer_unit(time)
        # Mooncake's milliseconds are whole. Other traces use its column names with seconds.
        if self._unit is None or (self._assumes_ms and not time.is_integer()):
            raise BadRow(
                f'"{self._names[self._time]}" is {value}, which may be seconds or milliseconds. '
                "Pass --trace-time-unit s or --trace-time-unit ms"
            )
        return time * self._unit

    def _infer_unit(self, time: float) -> float | None:
        for unit in TIME_UNITS.values():
            if _UNIX_TIMES[0] <= time * unit < _UNIX_TIMES[1]:
                return unit
        self._assumes_ms = self._input == "inputlength"
        return _PUBLISHED_UNITS.get(self._input)


def _number_or_date(value: object) -> float | datetime | None:
    if isinstance(value, datetime):
        return value
    text = str(value).strip()
    try:
        number = float(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        except ValueError:
            return None
    return number if abs(number) < 1e20 else None  # not NaN either


def _blocks(value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        value = list_in_cell(value, "hash_ids") if value.strip() else None
    if value is None:
        return ()
    if not isinstance(value, list) or not all(
        type(each) is int or _WHOLE_NUMBER.fullmatch(str(each)) for each in value
    ):
        raise BadRow('"hash_ids" is not a list of whole numbers. Fix or remove the row')
    return tuple(each if type(each) is int else int(str(each).split(".")[0]) for each in value)


def _block_tokens(requests: list[TraceRequest]) -> int:
    """Mooncake's size, or the smaller power of two with which the blocks cover every prompt."""
    needed = (math.ceil(r.input_tokens / len(r.blocks)) for r in requests if r.blocks)
    largest = max(needed, default=MOONCAKE_BLOCK_TOKENS)
    return min(MOONCAKE_BLOCK_TOKENS, 1 << (largest - 1).bit_length())
