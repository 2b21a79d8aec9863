"""A chart over time: a scale to its left, times below it, and figures to its right."""

from collections.abc import Callable, Sequence

from rich.style import Style

from spectre_cli.reports.figures import duration
from spectre_cli.tui.charts import bars, round_top
from spectre_cli.tui.lines import GAP, Line, beside, block, muted, table_row, text
from spectre_cli.tui.palette import FAINT
from spectre_cli.tui.view import View

Figure = tuple[str, str] | tuple[str, str, Style]  # label and value
Format = Callable[[float], str]


def _short(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else f"{value:g}"


class Timeline:
    """Timelines of one width have the same columns, so that their times align."""

    def __init__(self, view: View, width: int, height: int, has_figures: bool = True) -> None:
        self._view, self._height = view, height
        self.scale_width, self.figures_width = 10 if width >= 80 else 5, 23
        self.width = width - self.scale_width - has_figures * (GAP + self.figures_width)
        self.is_tall = height >= 7  # which leaves a row for the times
        self.rows = height - self.is_tall

    def bars(self, name: str, style: Style | Sequence[Style], show: Format = _short) -> list[Line]:
        values = self._view.series(name, self.width)
        top = round_top(values)
        return self.scaled(bars(values, top, self.rows, style), top, show)

    def scaled(self, plot: Sequence[Line], top: float, show: Format = _short) -> list[Line]:
        labels = {len(plot) - 1: "0", 0: show(top)}
        if len(plot) >= 7:
            labels[len(plot) // 2] = show(top / 2)
        chart = [
            muted(labels.get(row, "").rjust(self.scale_width - 1))
            + text("┤" if row in labels else "│", FAINT)
            + line
            for row, line in enumerate(plot)
        ]
        return [*chart, self.times()]

    def times(self) -> Line:
        ticks, axis = 4 if self.width >= 48 else 2 if self.width >= 24 else 1, ""
        for tick in range(ticks):
            ago = duration(self._view.controls.window_s * (1 - tick / ticks))
            axis = axis.ljust(self.width * tick // ticks) + f"-{ago}"
        return muted(" " * self.scale_width + axis.ljust(self.width - 3) + "now")

    def table(self, figures: Sequence[Figure]) -> list[Line]:
        return [table_row(self.figures_width, *figure) for figure in figures]

    def join(self, chart: Sequence[Line], table: Sequence[Line]) -> list[Line]:
        left = block(chart, self.scale_width + self.width, self._height)
        return beside([left, block(table, self.figures_width, self._height)])
