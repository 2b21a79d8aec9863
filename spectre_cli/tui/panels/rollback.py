"""The rollback ratio r against r*, and the three figures that r* comes from."""

from spectre_cli.reports.notes import old_measurements
from spectre_cli.tui.axes import time_axis, with_scale
from spectre_cli.tui.charts import Trace, traces
from spectre_cli.tui.figures import count, labelled, latency, ratio, table_row
from spectre_cli.tui.lines import Line, spread, text
from spectre_cli.tui.palette import ACCENT, BOLD, KIND_STYLES, MUTED, WARN
from spectre_cli.tui.panels.body import Body, Columns, greyed
from spectre_cli.tui.view import View
from spectre_runtime.spec.planner.formulas import prefers_parallel
from spectre_runtime.telemetry.snapshot import Speculation


def draw(view: View, width: int, height: int) -> Body:
    columns, ascii_only = Columns.within(width), view.controls.ascii_only
    dots, has_axis = 2 * columns.chart, height >= 7
    drawn = [
        Trace(view.series(dots, lambda sample: sample.rollback_ratio), ACCENT),
        Trace(view.series(dots, lambda sample: sample.r_star), WARN, "-", dashed=True),
    ]
    plot = traces(drawn, 1, columns.chart, height - has_axis, ascii_only)
    chart = with_scale(plot, 1, columns.scale)
    chart.append(time_axis(view.controls.window_s, columns.chart, columns.scale))
    figures = _figures(view, columns.figures) if has_axis else _few_figures(view, columns.figures)
    legend = [text("* r" if ascii_only else "─ r", ACCENT), text("╌ r*", WARN)]
    note = _favoured(view.now.speculation)
    if old := old_measurements(view.now):
        figures, note = greyed(figures), text(old, WARN)
    return Body(columns.join(chart, figures, height), [note, *legend])


def _figures(view: View, width: int) -> list[Line]:
    now = view.now.speculation
    return [
        table_row("r   rolled back", ratio(now.rollback_ratio), width, ACCENT + BOLD),
        table_row("r*  break-even", ratio(now.r_star), width, WARN + BOLD),
        [],
        table_row("T_D draft", latency(now.t_draft_ms), width),
        table_row("T_T verify", latency(now.t_target_ms), width),
        table_row("L   tokens", ratio(now.accept_length), width),
        [],
        table_row("all rollbacks", count(view.now.totals.rollbacks), width),
    ]


def _few_figures(view: View, width: int) -> list[Line]:
    now = view.now.speculation
    r = labelled("r", ratio(now.rollback_ratio), ACCENT + BOLD)
    return [
        spread(r, labelled("r*", ratio(now.r_star), WARN + BOLD), width),
        table_row("T_D draft", latency(now.t_draft_ms), width),
        table_row("T_T verify", latency(now.t_target_ms), width),
        table_row("L   tokens", ratio(now.accept_length), width),
    ]


def _favoured(now: Speculation) -> Line:
    """What the paper's rule says. Mode `auto` weighs more than this."""
    if now.rollback_ratio is None or now.r_star is None:
        return []
    if now.last_round in ("plain", "serial"):  # the rule chooses between the other two
        return []
    if prefers_parallel(now.rollback_ratio, now.r_star):
        return text("favours ", MUTED) + text("parallel", KIND_STYLES["parallel"])
    return text("favours ", MUTED) + text("ordinary", KIND_STYLES["ordinary"])
