"""A drawn line in ASCII alone, cell for cell."""

import re

from rich.cells import cell_len
from rich.segment import Segment

from spectre_cli.tui.lines import Line

_STAND_INS = str.maketrans(
    "─╌│┤╭╮╰╯▁▂▃▄▅▆▇█■□●◐○✗·…–−×γ≤≥→",
    "--|+++++__..==###=*~ox.~--xg<>>",
)


def to_ascii(line: Line) -> Line:
    return [Segment(ascii_text(segment.text), segment.style) for segment in line]


def ascii_text(words: str) -> str:
    words = words.translate(_STAND_INS)
    if words.isascii():
        return words
    return re.sub(r"[^\x00-\x7f]+", lambda run: "?" * cell_len(run.group()), words)
