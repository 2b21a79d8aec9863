"""CSV and TSV. The header is found by its names: `csv.Sniffer` is misled by titles and by prose."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from spectre_runtime.measure.datasets.columns import KNOWN_COLUMNS, column_key
from spectre_runtime.measure.datasets.rows import MAX_ROW_CHARS, BadRow

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 20
SAMPLE_LINES = 200

_COLUMN_NAME = re.compile(r"(?!\d+$)[\w#./()%:-]*( [\w#./()%:-]+){0,3}(?<![.:])")
_IDENTIFIER = re.compile("[a-z_]*")


class Layout(NamedTuple):
    separator: str
    header: list[str]  # empty for one column of prompts with no header
    header_line: int  # the rows start on the next line
    padded: bool = False  # a space follows each separator
    quoted: bool = True

    @property
    def has_names(self) -> bool:
        """Whether the header reads as several names. In prose, too, a space follows a comma."""
        pattern = _IDENTIFIER if self.padded else _COLUMN_NAME
        return sum(map(bool, self.header)) > 1 and all(map(pattern.fullmatch, self.header))


def table_rows(lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, object]]:
    """Each row with the line it starts on. Empty rows, code fences and repeated headers go."""
    header, keys = layout.header, [column_key(name) for name in layout.header]
    if repeated := next((k for k in keys if k in KNOWN_COLUMNS and keys.count(k) > 1), None):
        raise BadRow(f'two columns are called "{repeated}"', "Rename one", layout.header_line)
    for line, cells in _records(lines, layout):
        if [cell.strip().lstrip("\ufeff") for cell in cells] in (header, ["```"]):
            continue
        if len(header) <= 1:  # nothing to separate, so a comma is part of the text
            text = layout.separator.join(cells)
            yield line, {header[0]: text} if header else text.strip()
        elif "".join(cells[len(header) :]).strip():
            problem = f"the row has {len(cells)} cells and the header {len(header)}"
            raise BadRow(problem, f"Put quotes around text that holds {layout.separator!r}", line)
        else:
            yield line, dict(zip(header, cells, strict=False))


def find_layout(start: str, named_as_table: bool, column: str | None) -> Layout | None:
    """From a file's first lines. None if it is plain lines."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = [f"{line}\n" for line in start.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]]
    guesses = [
        _with_header_at(lines, number)
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1)
        if line.strip() and not line.lower().startswith("sep=")
    ]
    given = {column_key(column)} if column else set()
    for number, guess in enumerate(guesses):
        header, keys = guess.header, set(map(column_key, guess.header))
        if keys.isdisjoint(KNOWN_COLUMNS | given):
            continue
        widths_above = {len(other.header) for other in guesses[:number] if other.has_names}
        if len(header) == 1:
            # Below a short title, a line that says "question" is a prompt.
            if keys == given or (named_as_table and number <= 3 and not widths_above):
                return guess
            continue
        # A row of data may hold a known name too, as in `7,question,How do I log in?`.
        may_be_data = len(header) in widths_above or any(map(str.isdecimal, header))
        if may_be_data and not all(map(_COLUMN_NAME.fullmatch, header)):
            continue
        if named_as_table or column or _is_regular(lines, guess):
            return guess
    return _without_known_names(lines, guesses) if named_as_table and guesses else None


def _without_known_names(lines: list[str], guesses: list[Layout]) -> Layout | None:
    first = guesses[0]
    if regular := next((guess for guess in guesses if _is_regular(lines, guess)), None):
        return regular
    if first.has_names and any(width > 1 for width in _widths(lines, first)):
        return first
    headless = Layout(first.separator, [], first.header_line - 1, quoted=first.quoted)
    widths, name = _widths(lines, headless), first.header[0]
    if len(first.header) > 1 and widths == {len(first.header)} and not first.padded:
        remedy = 'Put "prompt" above the prompts, or rename the file to .txt if each line is one'
        raise BadRow("the table has no header", remedy, first.header_line)
    if widths == {1} and name and _IDENTIFIER.fullmatch(name):
        remedy = f"For a header, pass --prompt-column {name}. For a prompt, rename the file to .txt"
        raise BadRow(f'"{name}" may be a header or a prompt', remedy, first.header_line)
    return headless if widths == {1} else None  # a spreadsheet quotes a single column, too


def _with_header_at(lines: list[str], number: int) -> Layout:
    """Takes the separator that gives this line the most cells."""
    line = lines[number - 1]
    cells = {s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in SEPARATORS}
    separator = max(SEPARATORS, key=lambda each: len(cells[each]))
    header = [name.strip() for name in cells[separator]]
    layout = Layout(separator, header, number, padded=f"{separator} " in line)
    # Many TSV files quote nothing, so a quote there may be part of the text.
    return layout._replace(quoted=separator != "\t" or 0 not in _widths(lines, layout))


def _is_regular(lines: list[str], layout: Layout) -> bool:
    return layout.has_names and _widths(lines, layout) == {len(layout.header)}


def _widths(lines: list[str], layout: Layout) -> set[int]:
    """The numbers of cells in the rows. 0 stands for a row with a stray quote."""
    widths: set[int] = set()
    try:
        widths.update(len(cells) for _, cells in _records(lines, layout))
    except BadRow as error:
        if "expected after" in str(error):  # otherwise the sample ended inside a cell
            widths.add(0)
    return widths


def _records(lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(lines, layout.header_line, None),
        delimiter=layout.separator,
        skipinitialspace=layout.padded,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = layout.header_line + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = layout.header_line + reader.line_num + 1
    except csv.Error as error:
        problem = f"the row's quotes do not match ({error})"
        raise BadRow(problem, 'Inside quotes, write " as ""', line) from None
