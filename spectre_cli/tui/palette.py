"""The dashboard's colours. Whatever a colour says, a word or a shape says too."""

from functools import lru_cache

from rich.color import Color, blend_rgb
from rich.style import Style

from spectre_runtime.tuning import RoundKind

BACKGROUND = "#10131c"
FOREGROUND = "#d5dbee"

BOLD = Style(bold=True)
MUTED = Style(color="#8590ad")
FAINT = Style(color="#3f4863")
TITLE = Style(color="#a9b8e8", bold=True)
ACCENT = Style(color="#6cb6ff")
GOOD = Style(color="#7ddc8f")
WARN = Style(color="#f2c45f")
BAD = Style(color="#ff6e7f")
DRAFT = Style(color="#45d0bc")
NATIVE = Style(color="#ff9e64")
REVERSE = Style(reverse=True, bold=True)

KIND_STYLES: dict[RoundKind, Style] = {
    "parallel": DRAFT,
    "ordinary": Style(color="#6c9cff"),
    "serial": Style(color="#c792f5"),
    "plain": Style(color="#8a93ab"),
}
KIND_MARKS: dict[RoundKind, str] = {"parallel": "P", "ordinary": "O", "serial": "S", "plain": "-"}


@lru_cache(maxsize=1024)
def shaded(style: Style, depth: float) -> Style:
    """`style` sunk towards the background: not at all at depth 0, by more than half at 1."""
    if style.color is None:
        return style
    ink, paper = style.color.get_truecolor(), Color.parse(BACKGROUND).get_truecolor()
    return Style(color=Color.from_triplet(blend_rgb(ink, paper, 0.6 * depth)))
