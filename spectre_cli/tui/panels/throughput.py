"""Tokens a second over time, in the colour of the rounds that made them."""

from spectre_cli.reports.notes import old_rounds
from spectre_cli.tui.axes import time_axis, with_scale
from spectre_cli.tui.charts import bars, round_top
from spectre_cli.tui.figures import count, duration, latency, rate, table_row
from spectre_cli.tui.lines import text
from spectre_cli.tui.palette import KIND_STYLES, MUTED
from spectre_cli.tui.panels.body import Body, Columns
from spectre_cli.tui.view import View


def draw(view: View, width: int, height: int) -> Body:
    columns = Columns.within(width)
    rates = view.series(columns.chart, lambda sample: sample.tokens_per_s)
    styles = [
        KIND_STYLES[(column[-1].kind if column else None) or "plain"]
        for column in view.columns(columns.chart)
    ]
    top, has_axis = round_top(rates), height >= 7
    chart = with_scale(bars(rates, top, height - has_axis, styles), top, columns.scale)
    chart.append(time_axis(view.controls.window_s, columns.chart, columns.scale))
    figures = [table_row(label, value, columns.figures) for label, value in _figures(view, height)]
    note = text(f"tok/s, last {duration(view.controls.window_s)}", MUTED)
    return Body(columns.join(chart, figures, height), [note])


def _figures(view: View, height: int) -> list[tuple[str, str]]:
    target, totals = view.now.target, view.now.totals
    is_live = not old_rounds(view.now)
    serving = [
        ("1st token", latency(target.ttft_ms if is_live else None)),
        ("per token", latency(target.tpot_ms if is_live else None)),
        ("running", count(target.running)),
        ("queued", count(target.queued)),
    ]
    seconds = sum(sample.work.seconds for sample in view.window)
    tokens = sum(sample.work.tokens for sample in view.window)
    rates = [
        ("tok/s now", rate(target.tokens_per_s)),
        ("mean", rate(tokens / seconds if seconds else None)),
        ("peak", rate(view.peak(lambda sample: sample.tokens_per_s))),
    ]
    if height < 8:
        return serving + rates[1:]
    since_start = [("all tokens", count(totals.tokens)), ("all requests", count(totals.requests))]
    return [*rates, ("", ""), *serving, ("", ""), *since_start]
