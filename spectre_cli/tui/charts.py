"""Bars, lines and meters, drawn in characters."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.style import Style

from spectre_cli.tui.lines import Line, from_cells, text
from spectre_cli.tui.palette import FAINT, shaded

Series = Sequence[float | None]
Cell = tuple[str, Style | None]

EIGHTHS = " ▁▂▃▄▅▆▇█"
BLANK: Cell = (" ", None)
BRAILLE = 0x2800
# The bit of each dot in a braille cell, by column and then by row from the top.
DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


class ChartLine(NamedTuple):
    values: Series  # two for each cell
    style: Style
    dashed: bool = False


def round_top(values: Iterable[float | None], least: float = 1.0) -> float:
    """A round number that no value is above."""
    peak = max([least, *(value for value in values if value is not None)])
    scale = 10 ** math.floor(math.log10(peak))
    return next(top * scale for top in (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 15) if top * scale >= peak)


def bars(values: Series, top: float, height: int, style: Style | Sequence[Style]) -> list[Line]:
    """A bar for each value. Any value above zero shows; zero leaves a dot, unknown nothing."""
    styles = [style] * len(values) if isinstance(style, Style) else style
    levels = [
        max(1, round(_share(value, top) * height * 8)) if value and value > 0 else 0
        for value in values
    ]

    def cell(column: int, floor: int) -> Cell:
        if levels[column] > floor:
            depth = (height - 1 - floor // 8) / height
            return EIGHTHS[min(8, levels[column] - floor)], shaded(styles[column], depth)
        return ("·", FAINT) if floor == 0 and values[column] is not None else BLANK

    return [
        from_cells(cell(column, row * 8) for column in range(len(values)))
        for row in reversed(range(height))
    ]


def line_chart(drawn: Sequence[ChartLine], top: float, height: int, ascii_only: bool) -> list[Line]:
    """Lines of braille dots. Where two share a cell, it has the later one's colour."""
    grid = [[BLANK] * (len(drawn[0].values) // 2) for _ in range(height)]
    lit: dict[tuple[int, int], int] = {}
    for line in drawn:
        mark = "-" if line.dashed else "*"
        for x, y in _dots(line, top, 4 * height):
            row, column = y // 4, x // 2
            bits = lit[row, column] = lit.get((row, column), 0) | DOTS[x % 2][y % 4]
            grid[row][column] = (mark if ascii_only else chr(BRAILLE + bits), line.style)
    return [from_cells(row) for row in grid]


def meter(parts: Sequence[tuple[float | None, str, Style]], width: int) -> Line:
    """Shares of a whole, end to end, each in its own character."""
    line: Line = []
    used, reached = 0, 0.0
    for share, char, style in parts:
        if share and share > 0:
            reached += min(1.0, share)
            cells = min(width - used, max(1, round(reached * width) - used))
            line += text(char * cells, style)
            used += cells
    return line + text("·" * (width - used), FAINT)


def _dots(line: ChartLine, top: float, height: int) -> Iterator[tuple[int, int]]:
    """A solid line joins each value to the one before it."""
    before = None
    for x, value in enumerate(line.values):
        y = None if value is None else round((1 - _share(value, top)) * (height - 1))
        if y is not None and not (line.dashed and x // 2 % 2):
            start = y if before is None or line.dashed else before
            yield from ((x, dot) for dot in range(min(start, y), max(start, y) + 1))
        before = y


def _share(value: float, top: float) -> float:
    return min(1.0, max(0.0, value / top))
