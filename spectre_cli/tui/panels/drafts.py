"""What becomes of drafts: how often they are rolled back, and how often accepted."""

from collections.abc import Iterable, Sequence

from spectre_cli.reports.figures import count, figure, latency, percent
from spectre_cli.reports.notes import drafting_sources, old_measurements
from spectre_cli.tui import lines as ln
from spectre_cli.tui.charts import ChartLine, bars, line_chart, meter
from spectre_cli.tui.lines import Body, Line, labelled, muted, table_row, text
from spectre_cli.tui.palette import ACCENT, BOLD, GOOD, KIND_STYLES, WARN
from spectre_cli.tui.timeline import Figure, Timeline
from spectre_cli.tui.view import View
from spectre_runtime.spec.planner.formulas import prefers_parallel
from spectre_runtime.telemetry.snapshot import Snapshot, Speculation, Totals
from spectre_runtime.tuning import RoundKind

WIDEST_SLOT = 9


def rollback(view: View[Snapshot], width: int, height: int) -> Body:
    """The rollback ratio r against r*, and the three figures that r* comes from."""
    timeline, now = Timeline(view, width, height), view.now.speculation
    drawn = [
        ChartLine(view.series("rollback_ratio", 2 * timeline.width), ACCENT),
        ChartLine(view.series("r_star", 2 * timeline.width), WARN, dashed=True),
    ]
    chart = timeline.scaled(line_chart(drawn, 1, timeline.rows, view.controls.ascii_only), 1)
    r, r_star = (figure(now.rollback_ratio), ACCENT + BOLD), (figure(now.r_star), WARN + BOLD)
    terms: list[Figure] = [
        ("T_D draft", latency(now.t_draft_ms)),
        ("T_T verify", latency(now.t_target_ms)),
        ("L   tokens", figure(now.accept_length)),
    ]
    if timeline.is_tall:
        ratios: list[Figure] = [("r   rolled back", *r), ("r*  break-even", *r_star)]
        in_all = ("all rollbacks", count(view.now.totals.rollbacks))
        table = timeline.table([*ratios, ("", ""), *terms, ("", ""), in_all])
    else:
        both = ln.spread(labelled("r", *r), labelled("r*", *r_star), timeline.figures_width)
        table = [both, *timeline.table(terms)]
    note = _favoured(now) if view.now.drafters else muted("T_D and r* need a drafter")
    if old := old_measurements(view.now):
        table, note = ln.greyed(table), text(old, WARN)
    legend = [text("* r" if view.controls.ascii_only else "─ r", ACCENT), text("╌ r*", WARN)]
    return Body(timeline.join(chart, table), [note, *legend])


def _favoured(now: Speculation) -> Line:
    """What the paper's rule says of parallel and ordinary rounds. Mode `auto` weighs more."""
    if now.rollback_ratio is None or now.r_star is None or now.last_round in ("plain", "serial"):
        return []
    kind: RoundKind = "parallel" if prefers_parallel(now.rollback_ratio, now.r_star) else "ordinary"
    return labelled("favours", kind, KIND_STYLES[kind])


def acceptance(view: View[Snapshot], width: int, height: int) -> Body:
    """Drafts accepted by position and by source, and how often a branch is ready."""
    now, is_tall = view.now.speculation, height >= 9
    below = _by_source(view.now.totals, width, is_tall)
    if view.now.drafters:
        hit_rate = None if now.last_round == "serial" else now.branch_hit_rate  # none is made there
        branches = "off" if now.branches is False else percent(hit_rate)
        below.append(table_row(width, "branch ready on rollback", branches))
        below += [meter([(hit_rate, "■", ACCENT)], width)] * is_tall
    shares, rows = list(now.acceptance_by_position), height - len(below)
    while shares and shares[-1] is None:
        shares.pop()
    if not shares:
        return Body(ln.centred(["no drafts verified yet"], width, rows) + below)
    lines = _by_position(shares[:width], width, rows) + below
    if old := old_measurements(view.now):
        return Body(ln.greyed(lines), [text(old, WARN)])
    return Body(lines, [muted("by position")])


def _by_source(totals: Totals, width: int, is_tall: bool) -> list[Line]:
    """A line for each source, or one line with their shares of the accepted drafts."""
    sources = drafting_sources(totals)
    if is_tall:
        return [
            table_row(width, f"accepted from {name}", f"{count(s.accepted)} of {count(s.drafted)}")
            for name, s in sources.items()
        ]
    if sources.keys() <= {"model"}:  # the drafter alone has nothing to share with
        return []
    whole = max(1, totals.accepted)
    parts = (labelled(name, percent(source.accepted / whole)) for name, source in sources.items())
    shares = ln.listed(parts, width, " ")
    label = "share" if ln.width_of(shares) + len("share") < width else ""
    return [ln.justified(muted(label), shares, width)]


def _by_position(shares: Sequence[float | None], width: int, height: int) -> list[Line]:
    slot = min(WIDEST_SLOT, width // len(shares))
    bar = max(1, slot - 1 - (slot > 5))
    indent = text(" " * ((width - slot * len(shares) + slot - bar) // 2))

    def labels(words: Iterable[str]) -> str:
        return "".join((w if len(w) <= slot else "").center(bar).ljust(slot) for w in words)

    below = [text(labels(map(percent, shares)), BOLD)] if slot >= 4 else []
    if height - len(below) >= 4:
        below.append(muted(labels(str(n + 1) for n in range(len(shares)))))
    values = [value for share in shares for value in [share] * bar + [None] * (slot - bar)]
    return [indent + line for line in bars(values, 1, height - len(below), GOOD) + below]
