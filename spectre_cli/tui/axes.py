"""The scale to the left of a chart and the times below it."""

from collections.abc import Callable, Sequence

from spectre_cli.tui.figures import duration
from spectre_cli.tui.lines import Line, text
from spectre_cli.tui.palette import FAINT, MUTED

SCALE_WIDTH = 5


def short(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else f"{value:g}"


def with_scale(
    chart: Sequence[Line],
    top: float,
    width: int = SCALE_WIDTH,
    show: Callable[[float], str] = short,
) -> list[Line]:
    labels = {len(chart) - 1: "0", 0: show(top)}
    if len(chart) >= 7:
        labels[len(chart) // 2] = show(top / 2)
    return [
        text(labels.get(row, "").rjust(width - 1), MUTED)
        + text("┤" if row in labels else "│", FAINT)
        + line
        for row, line in enumerate(chart)
    ]


def time_axis(window_s: int, width: int, indent: int = SCALE_WIDTH) -> Line:
    ticks = 4 if width >= 48 else 2 if width >= 24 else 1
    axis = ""
    for tick in range(ticks):
        axis = axis.ljust(width * tick // ticks) + f"-{duration(window_s * (1 - tick / ticks))}"
    return text(" " * indent + axis.ljust(width - 3) + "now", MUTED)
