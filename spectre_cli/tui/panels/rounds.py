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
from spectre_runtime.control.tuning import RoundKind
from spectre_runtime.telemetry.history import Sample
from spectre_runtime.telemetry.snapshot import Round

LEAST_STRIP_ROWS = 3  # kind, γ and reason
LABEL_WIDTH = 7


def draw(view: View, width: int, height: int) -> Body:
    switches = sum(sample.work.switches for sample in view.window)
    counted = _count_rounds(view.window)
    notes = [text(plural(switches, "switch", "switches"), MUTED)]
    lane_rows = (height - LEAST_STRIP_ROWS - 1) // len(KIND_MARKS)
    if lane_rows < 1:
        legend = [_legend(kind) for kind in KIND_MARKS]
        lines = [
            *_strip(view, LABEL_WIDTH, width, height > LEAST_STRIP_ROWS),
            _reason(view, LABEL_WIDTH),
        ]
        return Body(lines, legend + notes)
    columns = Columns.within(width)
    lines = _lanes(view, columns, lane_rows, counted)
    strip = _strip(view, columns.scale, width, with_gains=height - len(lines) > LEAST_STRIP_ROWS)
    lines += [[]] * (height - len(lines) - len(strip) - 1)
    lines += [*strip, _reason(view, columns.scale)]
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


def _strip(view: View, label_width: int, width: int, with_gains: bool) -> list[Line]:
    """A character for each round, the newest at the right."""
    cells = width - label_width
    rounds = view.past.rounds[-cells:]
    rows = {
        "latest": from_cells(
            (KIND_MARKS[each.kind], KIND_STYLES[each.kind] + REVERSE) for each in rounds
        ),
        "γ": _widths(rounds),
    }
    if with_gains:
        gains = [each.tokens / max(1, each.batch) for each in rounds]
        top = max([2, *(each.gamma for each in rounds)])
        rows["gained"] = bars(gains, top, 1, [KIND_STYLES[each.kind] for each in rounds])[0]
    empty = text("·" * (cells - len(rounds)), FAINT)
    return [_label(label, label_width) + empty + line for label, line in rows.items()]


def _widths(rounds: Sequence[Round]) -> Line:
    """γ where it changes, and a rule for as long as it holds."""
    line: Line = []
    for gamma, run in groupby(each.gamma for each in rounds):
        length = len(list(run))
        number = str(gamma) if len(str(gamma)) <= length else "+"
        line += text(number) + text("─" * (length - len(number)), FAINT)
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
