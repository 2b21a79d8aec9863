"""CSV and TSV: where the header is, what separates the cells, and the rows under it."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from spectre_runtime.measure.datasets.columns import KNOWN_COLUMNS, column_key
from spectre_runtime.measure.datasets.text_rows import MAX_ROW_CHARS, BadLine

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 20
SAMPLE_LINES = 200

_COLUMN_NAME = re.compile(r"(?!\d+$)[\w#./()%:-]*( [\w#./()%:-]+){0,3}(?<![.:])")


class Layout(NamedTuple):
    separator: str
    header: list[str]  # empty for one column of prompts with no header
    first_line: int  # of the rows, counted from 0
    padded: bool = False  # a space follows each separator
    quoted: bool = True


def find_layout(start: str, named_as_table: bool, column: str | None) -> Layout | None:
    """From the start of a file's text. None if it is plain lines."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = [f"{line}\n" for line in start.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]]
    known = KNOWN_COLUMNS | {column_key(column)} if column else KNOWN_COLUMNS
    layouts = [
        _layout_at(lines, number)
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES])
        if line.strip() and not line.lower().startswith("sep=")
    ]
    for layout in layouts:
        names = [column_key(name) for name in layout.header]
        if known.isdisjoint(names) or not _may_be_header(layouts, layout):
            continue
        if len(names) == 1:
            # Further down, a line that says "question" is a prompt.
            if (named_as_table and _under_title(layouts, layout)) or column_key(
                column or ""
            ) in names:
                return layout
        elif named_as_table or column or _is_regular(lines, layout):
            return layout
    return _unfamiliar_layout(lines, layouts) if named_as_table and layouts else None


def table_rows(lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, object]]:
    """Each row with the line it starts on. Empty rows, code fences and repeated headers go."""
    names = [column_key(name) for name in layout.header if name]
    if repeated := next((n for n in names if n in KNOWN_COLUMNS and names.count(n) > 1), None):
        raise BadLine(layout.first_line, f'two columns are called "{repeated}". Rename one.')
    width = len(layout.header)
    for line, cells in _records(lines, layout):
        if "".join(cells).strip() in ("", "```") or _is_header(cells, layout):
            continue
        if width <= 1:  # nothing to separate, so a comma is part of the text
            text = layout.separator.join(cells)
            yield line, {layout.header[0]: text} if width else text.strip()
        elif "".join(cells[width:]).strip():
            raise BadLine(
                line,
                f"the row has {len(cells)} cells and the header {width}. "
                f"Put quotes around text that holds {layout.separator!r}.",
            )
        else:
            yield line, dict(zip(layout.header, cells, strict=False))


def _is_header(cells: list[str], layout: Layout) -> bool:
    first = cells[0].strip().lstrip("\ufeff")
    return [first] == layout.header[:1] and [c.strip() for c in cells[1:]] == layout.header[1:]


def _records(lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(lines, layout.first_line, None),
        delimiter=layout.separator,
        skipinitialspace=layout.padded,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = layout.first_line + 1
    try:
        for cells in reader:
            yield line, cells
            line = layout.first_line + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(
            line, f'the row\'s quotes do not match ({error}). Inside quotes, write " as "".'
        ) from None


def _layout_at(lines: list[str], number: int) -> Layout:
    """With this line as the header, and the separator that gives it the most cells."""
    line = lines[number]
    cells = {s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in SEPARATORS}
    separator = max(SEPARATORS, key=lambda each: len(cells[each]))
    header = [name.strip() for name in cells[separator]]
    layout = Layout(separator, header, number + 1, padded=f"{separator} " in line)
    # Many TSV files quote nothing, so a quote there may be part of the text.
    unquoted = separator == "\t" and _has_stray_quote(lines, layout)
    return layout._replace(quoted=not unquoted)


def _has_stray_quote(lines: list[str], layout: Layout) -> bool:
    try:
        list(_records(lines, layout))
    except BadLine as error:
        return "expected after" in str(error)  # otherwise the sample ended inside a cell
    return False


def _may_be_header(layouts: list[Layout], layout: Layout) -> bool:
    """A row of data may hold a known name too, as in `7,question,How do I log in?`."""
    above = layouts[: layouts.index(layout)]
    return _looks_like_names(layout.header) or not (
        any(cell.isdecimal() for cell in layout.header)
        or any(len(o.header) == len(layout.header) and _is_unfamiliar_header(o) for o in above)
    )


def _is_unfamiliar_header(layout: Layout) -> bool:
    """Names that are not prose, in which a space follows each comma."""
    is_prose = layout.padded and not all(re.fullmatch("[a-z_]*", name) for name in layout.header)
    return sum(map(bool, layout.header)) > 1 and _looks_like_names(layout.header) and not is_prose


def _under_title(layouts: list[Layout], layout: Layout) -> bool:
    """Whether at most a title stands above: few lines, and no other table's header."""
    above = layouts[: layouts.index(layout)]
    return len(above) <= 3 and not any(map(_is_unfamiliar_header, above))


def _looks_like_names(cells: list[str]) -> bool:
    return any(cells) and all(_COLUMN_NAME.fullmatch(cell) for cell in cells)


def _sample(lines: list[str], layout: Layout) -> list[list[str]]:
    """The first rows, less the last of a long file, which the sample may have cut."""
    rows: list[list[str]] = []
    with suppress(BadLine):
        rows.extend(cells for _, cells in _records(lines, layout) if "".join(cells).strip())
    return rows[:-1] if len(rows) > HEADER_SEARCH_LINES else rows


def _is_regular(lines: list[str], layout: Layout) -> bool:
    """Names above rows of as many cells."""
    widths = {len(cells) for cells in _sample(lines, layout)}
    return widths == {len(layout.header)} and _is_unfamiliar_header(layout)


def _unfamiliar_layout(lines: list[str], layouts: list[Layout]) -> Layout | None:
    """A .csv or .tsv file in which no column has a known name."""
    for layout in layouts:
        if _is_regular(lines, layout):
            return layout
    first = layouts[0]
    if _is_unfamiliar_header(first) and any(len(cells) > 1 for cells in _sample(lines, first)):
        return first
    headless = first._replace(header=[], first_line=first.first_line - 1, padded=False)
    widths = {len(cells) for cells in _sample(lines, headless)}
    if len(first.header) > 1 and widths == {len(first.header)} and not first.padded:
        raise BadLine(
            first.first_line,
            'the table has no header. Add one, with "prompt" above the prompts, '
            "or rename the file to .txt if each line is a prompt.",
        )
    if widths == {1} and re.fullmatch("[a-z_]+", first.header[0]):
        raise BadLine(
            first.first_line,
            f'"{first.header[0]}" may be a header or a prompt. For a header, pass '
            f"--prompt-column {first.header[0]}. For a prompt, rename the file to .txt.",
        )
    # A spreadsheet quotes the cells of a single column, too.
    return headless if widths == {1} and not _has_stray_quote(lines, headless) else None
