"""Mode switches: a lane for each kind of round over time, then the latest rounds one by one."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from spectre_cli.tui.axes import time_axis
from spectre_cli.tui.charts import bars
from spectre_cli.tui.figures import percent, plural
from spectre_cli.tui.lines import Line, from_cells, spread, text
from spectre_cli.tui.palette import BOLD, FAINT, KIND_MARKS, KIND_STYLES, MUTED, REVERSE
from spectre_cli.tui.panels.body import Body, Columns
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.history import Sample
from spectre_runtime.telemetry.snapshot import Round
from spectre_runtime.tuning import RoundKind

LEAST_STRIP_ROWS = 3  # kind, γ and reason
LABEL_WIDTH = 7


def draw(view: View, width: int, height: int) -> Body:
    switches = sum(sample.work.switches for sample in view.window)
    counted = _count_rounds(view.window)
    notes = [text(plural(switches, "switch", "switches"), MUTED)]
    spare = height - LEAST_STRIP_ROWS
    if spare < len(KIND_MARKS):
        strip = _strip(view, LABEL_WIDTH, width, gain_rows=spare)
        legend = [_legend(kind) for kind in KIND_MARKS]
        return Body([*strip[: height - 1], _reason(view, LABEL_WIDTH)], legend + notes)
    columns = Columns.within(width)
    # What is left over goes to the time axis, then to the gains, then to a gap.
    lane_rows = max(1, (spare - 2) // len(KIND_MARKS))
    lanes = _lanes(view, columns, lane_rows, counted)[:spare]
    gap = [text("")] if spare - len(lanes) >= 2 else []
    strip = _strip(view, columns.scale, width, gain_rows=spare - len(lanes) - len(gap))
    lines = [*lanes, *gap, *strip, _reason(view, columns.scale)]
    return Body(lines, [text(plural(counted.total(), "round"), MUTED), *notes])


def _lanes(view: View, columns: Columns, rows: int, counted: Counter[RoundKind]) -> list[Line]:
    by_column = [_count_rounds(column) for column in view.columns(columns.chart)]
    chart: list[Line] = []
    figures: list[Line] = []
    for kind, style in KIND_STYLES.items():
        shares = [each[kind] / max(1, each.total()) for each in by_column]
        name = kind if columns.scale > len(kind) else KIND_MARKS[kind]
        for row, line in enumerate(bars(shares, 1, rows, style), 1):
            label = name if row == rows else ""
            chart.append(text(label.rjust(columns.scale - 1), style) + text("│", FAINT) + line)
        share = text(percent(counted[kind] / counted.total() if counted.total() else None), BOLD)
        figures += [[]] * (rows - 1) + [spread(_legend(kind), share, columns.figures)]
    chart.append(time_axis(view.controls.window_s, columns.chart, columns.scale))
    return columns.join(chart, figures, len(chart))


def _strip(view: View, label_width: int, width: int, gain_rows: int) -> list[Line]:
    """A character for each round, the newest at the right."""
    cells = width - label_width
    rounds = view.past.rounds[-cells:]
    styles = [KIND_STYLES[each.kind] for each in rounds]
    kinds = from_cells((KIND_MARKS[each.kind], KIND_STYLES[each.kind] + REVERSE) for each in rounds)
    gains = [each.tokens / max(1, each.batch) for each in rounds]
    top = max([2, *(each.gamma for each in rounds)])
    rows = [kinds, _widths(rounds), *bars(gains, top, gain_rows, styles)]
    labels = ["latest", "γ", *[""] * (gain_rows - 1), "gained"]
    empty = text("·" * (cells - len(rounds)), FAINT)
    return [
        _label(label, label_width) + empty + row for label, row in zip(labels, rows, strict=False)
    ]


def _widths(rounds: Sequence[Round]) -> Line:
    """γ where it changes, and a rule for as long as it holds. Each digit is a round of its own."""
    line: Line = []
    for gamma, run in groupby(each.gamma for each in rounds):
        line += text(str(gamma) if gamma < 10 else "+") + text("─" * (len(list(run)) - 1), FAINT)
    return line


def _reason(view: View, label_width: int) -> Line:
    now = view.now.speculation
    if now.last_round is None:
        return _label("why", label_width) + text("no round has run yet", MUTED)
    plan = now.last_round if now.last_round == "plain" else f"{now.last_round} γ={now.gamma}"
    return (
        _label("why", label_width)
        + text(plan, KIND_STYLES[now.last_round] + BOLD)
        + text(f": {now.reason}" if now.reason else "")
    )


def _label(label: str, width: int) -> Line:
    return text(label.rjust(width - 1) + " ", MUTED)


def _legend(kind: RoundKind) -> Line:
    return text(KIND_MARKS[kind], KIND_STYLES[kind] + REVERSE) + text(f" {kind}", MUTED)


def _count_rounds(samples: Sequence[Sample]) -> Counter[RoundKind]:
    counted = dict.fromkeys(KIND_MARKS, 0)
    for sample in samples:
        for kind, rounds in sample.work.rounds.items():
            counted[kind] += rounds
    return Counter(counted)
