"""The estimated speed-up over time, against the line where speculation breaks even."""

from spectre_cli.tui.axes import SCALE_WIDTH, time_axis, with_scale
from spectre_cli.tui.charts import Trace, round_top, traces
from spectre_cli.tui.lines import text
from spectre_cli.tui.palette import GOOD, MUTED, WARN
from spectre_cli.tui.panels.body import Body
from spectre_cli.tui.verdict import SLOWER_BELOW
from spectre_cli.tui.view import View


def draw(view: View, width: int, height: int) -> Body:
    cells = width - SCALE_WIDTH
    speedups = view.series(2 * cells, lambda sample: sample.speedup)
    top = round_top(speedups, least=2)
    drawn = [
        Trace([1.0] * len(speedups), MUTED, "-", dashed=True),
        Trace(speedups, GOOD),
        Trace([each if each and each < SLOWER_BELOW else None for each in speedups], WARN),
    ]
    chart = traces(drawn, top, cells, height - 1, view.controls.ascii_only)
    lines = with_scale(chart, top, show=lambda value: f"{value:g}×")
    lines.append(time_axis(view.controls.window_s, cells))
    return Body(lines, [text("estimated", MUTED), text("╌ plain", MUTED)])
