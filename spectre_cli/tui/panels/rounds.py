"""A lane for each kind of round over time, then the latest rounds one by one."""

from itertools import groupby

from spectre_cli.reports.figures import percent, plural
from spectre_cli.tui.charts import bars
from spectre_cli.tui.lines import Body, Line, from_cells, muted, spread, text
from spectre_cli.tui.palette import BOLD, FAINT, KIND_MARKS, KIND_STYLES, REVERSE
from spectre_cli.tui.timeline import Timeline
from spectre_cli.tui.view import View, total_gains
from spectre_runtime.telemetry.snapshot import Snapshot, Speculation
from spectre_runtime.tuning import RoundKind

LEAST_STRIP_ROWS = 3  # kind, γ and reason
LABEL_WIDTH = 7


def rounds(view: View[Snapshot], width: int, height: int) -> Body:
    switches = muted(plural(view.gains["switches"], "switch", "switches"))
    spare = height - LEAST_STRIP_ROWS
    if spare < len(KIND_MARKS):
        *strip, reason = _strip(view, LABEL_WIDTH, width, gain_rows=spare)
        return Body([*strip[: height - 1], reason], [*map(_legend, KIND_MARKS), switches])
    # What is left over goes to the time axis, then to the gains, then to a gap.
    lane_rows = max(1, (spare - 2) // len(KIND_MARKS))
    timeline = Timeline(view, width, min(spare, lane_rows * len(KIND_MARKS) + 1))
    counts = {kind: view.gains[kind] for kind in KIND_MARKS}
    lines = _lanes(view, timeline, lane_rows, counts)
    lines += [[]] * (spare - len(lines) >= 2)
    lines += _strip(view, timeline.scale_width, width, gain_rows=spare - len(lines))
    return Body(lines, [muted(plural(sum(counts.values()), "round")), switches])


def _lanes(view: View, timeline: Timeline, rows: int, counts: dict[RoundKind, float]) -> list[Line]:
    columns = [total_gains(points) for points in view.columns(timeline.width)]
    wholes = [max(1, sum(gains[kind] for kind in counts)) for gains in columns]
    total, label_width = sum(counts.values()), timeline.scale_width - 1
    chart: list[Line] = []
    table: list[Line] = []
    for kind, style in KIND_STYLES.items():
        shares = [gains[kind] / whole for gains, whole in zip(columns, wholes, strict=True)]
        labels = [""] * (rows - 1) + [kind if len(kind) <= label_width else KIND_MARKS[kind]]
        for label, line in zip(labels, bars(shares, 1, rows, style), strict=True):
            chart.append(text(label.rjust(label_width), style) + text("│", FAINT) + line)
        share = text(percent(counts[kind] / total if total else None), BOLD)
        table += [[]] * (rows - 1) + [spread(_legend(kind), share, timeline.figures_width)]
    return timeline.join([*chart, timeline.times()], table)


def _strip(view: View[Snapshot], label_width: int, width: int, gain_rows: int) -> list[Line]:
    """A character for each round, the newest at the right. Below them, the planner's reason."""
    latest = view.history.rounds[label_width - width :]
    styles = [KIND_STYLES[each.kind] for each in latest]
    kinds = from_cells((KIND_MARKS[each.kind], KIND_STYLES[each.kind] + REVERSE) for each in latest)
    gammas: Line = []  # a digit where γ changes, and a rule for as long as it holds
    for gamma, run in groupby(each.gamma for each in latest):
        gammas += text(str(gamma) if gamma < 10 else "+") + text("─" * (len([*run]) - 1), FAINT)
    gains = [each.tokens / max(1, each.batch) for each in latest]
    top = max([2, *(each.gamma for each in latest)])
    empty = text("·" * (width - label_width - len(latest)), FAINT)
    rows = [empty + row for row in (kinds, gammas, *bars(gains, top, gain_rows, styles))]
    labels = ["latest", "γ", *[""] * (gain_rows - 1), "gained"]
    named = [*zip(labels, rows, strict=False), ("why", _reason(view.now.speculation))]
    return [muted(f"{label} ".rjust(label_width)) + row for label, row in named]


def _reason(now: Speculation) -> Line:
    if now.last_round is None:
        return muted("no round has run yet")
    plan = now.last_round if now.last_round == "plain" else f"{now.last_round} γ={now.gamma}"
    reason = f": {now.reason}" if now.reason else ""
    return text(plan, KIND_STYLES[now.last_round] + BOLD) + text(reason)


def _legend(kind: RoundKind) -> Line:
    return text(KIND_MARKS[kind], KIND_STYLES[kind] + REVERSE) + muted(f" {kind}")
