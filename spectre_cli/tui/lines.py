"""Lines of styled text, and ways to fit them together. Nothing here parses markup."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from spectre_cli.reports.printing import plain_text
from spectre_cli.tui.palette import BOLD, FAINT, MUTED

Line = list[Segment]
width_of = Segment.get_line_length

GAP = 2
# Wider than any terminal, so a longer text from a server need not be scanned.
LONGEST_TEXT = 1000
_STAND_INS = str.maketrans("─╌│┤╭╮╰╯▁▂▃▄▅▆▇█■□●◐○✗·…–−×γ≤≥→", "--|+++++__..==###=*~ox.~--xg<>>")


class Body(NamedTuple):
    """What a panel draws."""

    lines: Sequence[Line]
    notes: Sequence[Line] = ()  # beside the title, as many as fit


def text(words: str, style: Style | None = None) -> Line:
    return [Segment(plain_text(words[:LONGEST_TEXT]), style)]


def muted(words: str) -> Line:
    return text(words, MUTED)


def labelled(label: str, value: str, style: Style = BOLD) -> Line:
    return muted(f"{label} ") + text(value, style)


def greyed(lines: Sequence[Line]) -> list[Line]:
    """For figures that are old."""
    return [[Segment(segment.text, MUTED) for segment in line] for line in lines]


def in_ascii(line: Line) -> Line:
    """Cell for cell."""

    def spell(words: str) -> str:
        return re.sub(r"[^\0-\x7f]+", lambda run: "?" * cell_len(run[0]), words)

    return [Segment(spell(each.text.translate(_STAND_INS)), each.style) for each in line]


def from_cells(cells: Iterable[tuple[str, Style | None]]) -> Line:
    runs = groupby(cells, key=lambda cell: cell[1])
    return [Segment("".join(char for char, _ in run), style) for style, run in runs]


def clip(line: Line, width: int) -> Line:
    if width_of(line) <= width:
        return line
    return [*Segment.adjust_line_length(line, width - 1), Segment("…", MUTED)] if width > 0 else []


def fit(line: Line, width: int) -> Line:
    spare = width - width_of(line)
    return [*line, Segment(" " * spare)] if spare >= 0 else clip(line, width)


def justified(left: Line, right: Line, width: int) -> Line:
    """`left` and `right` at the two ends. `left` is clipped when both do not fit."""
    return fit(left, width - width_of(right)) + right


def spread(left: Line, right: Line, width: int) -> Line:
    """The same, but `right` is dropped when both do not fit."""
    return justified(left, right if width_of(left + right) < width else [], width)


def table_row(width: int, label: str, value: str, style: Style = BOLD) -> Line:
    return justified(muted(label), text(f" {value}", style), width)


def listed(parts: Iterable[Line], width: int, between: str = " · ") -> Line:
    """As many whole parts as fit, in order."""
    line: Line = []
    for part in filter(None, parts):
        longer = [*line, Segment(between, FAINT), *part] if line else part
        if line and width_of(longer) > width:
            break
        line = longer
    return line


def at_most(lines: list[Line], height: int) -> list[Line]:
    more = muted(f"and {len(lines) - height + 1} more")
    return lines if len(lines) <= height else [*lines[: height - 1], more]


def block(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    return [fit(line, width) for line in [*lines[:height], *[[]] * (height - len(lines))]]


def beside(blocks: Sequence[Sequence[Line]], gap: int = GAP) -> list[Line]:
    """Join blocks of one height from left to right."""
    space = Segment(" " * gap)
    return [[s for part in row for s in (space, *part)][1:] for row in zip(*blocks, strict=True)]


def centred(sentences: Sequence[str], width: int, height: int) -> list[Line]:
    above: list[Line] = [[]] * ((height - len(sentences)) // 2)
    return block(above + [muted(each.center(width)) for each in sentences], width, height)


def divide(total: int, weights: Sequence[float]) -> list[int]:
    """Whole parts of `total` in proportion to `weights`, with nothing left over."""
    edges = [round(total * sum(weights[:n]) / sum(weights)) for n in range(len(weights) + 1)]
    return [right - left for left, right in pairwise(edges)]
