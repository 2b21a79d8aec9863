"""A widget that shows ready-made lines, and repaints only those that changed."""

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from spectre_cli.tui.lines import Line


class Canvas(Widget):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[Line] = []

    def show(self, lines: list[Line]) -> None:
        before, self._lines = self._lines, lines
        changed = [y for y, line in enumerate(lines) if [line] != before[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else []
        return Strip(line).apply_style(self.rich_style).adjust_cell_length(self.size.width)
