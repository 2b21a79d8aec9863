"""How often drafts are accepted, by position and source, and how often a branch is ready."""

from collections.abc import Sequence

from spectre_cli.reports.notes import old_measurements
from spectre_cli.tui.charts import bars, meter
from spectre_cli.tui.figures import count, percent, table_row
from spectre_cli.tui.lines import Line, centred, text
from spectre_cli.tui.palette import ACCENT, BOLD, GOOD, MUTED, WARN
from spectre_cli.tui.panels.body import Body, greyed
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.snapshot import Snapshot

WIDEST_SLOT = 9


def draw(view: View, width: int, height: int) -> Body:
    now = view.now.speculation
    hit_rate = None if now.last_round == "serial" else now.branch_hit_rate  # those have no branches
    branches = "off" if now.branches is False else percent(hit_rate)
    below = _by_source(view.now, width) if height >= 9 else _lookup_share(view.now, width)
    if view.now.drafters:
        below.append(table_row("branch ready on rollback", branches, width))
        below += [meter([(hit_rate, "■", ACCENT)], width)] if height >= 9 else []
    shares = list(now.acceptance_by_position)
    while shares and shares[-1] is None:
        shares.pop()
    rows = height - len(below)
    if not shares:
        return Body(centred([text("no drafts verified yet", MUTED)], width, rows) + below)
    lines = _by_position(shares[:width], width, rows) + below
    if old := old_measurements(view.now):
        return Body(greyed(lines), [text(old, WARN)])
    return Body(lines, [text("by position", MUTED)])


def _by_source(now: Snapshot, width: int) -> list[Line]:
    def row(label: str, accepted: int, drafted: int) -> Line:
        return table_row(label, f"{count(accepted)} of {count(drafted)}", width)

    totals = now.totals
    if now.speculation.lookup is None:
        return [row("drafts accepted", totals.accepted, totals.drafted)]
    off = {"lookup": "" if now.speculation.uses_lookup else " (off)"}
    return [
        row(f"accepted from {name}{off.get(name, '')}", source.accepted, source.drafted)
        for name, source in totals.by_source.items()
        if now.drafters or name == "lookup"
    ]


def _lookup_share(now: Snapshot, width: int) -> list[Line]:
    """One line, for a small panel."""
    if not now.speculation.uses_lookup:
        return []
    accepted = now.totals.accepted
    share = now.totals.by_source["lookup"].accepted / accepted if accepted else None
    return [table_row("share from lookup", percent(share), width)]


def _by_position(shares: Sequence[float | None], width: int, height: int) -> list[Line]:
    slot = min(WIDEST_SLOT, width // len(shares))
    bar = max(1, slot - 1 - (slot > 5))
    indent = text(" " * ((width - slot * len(shares) + slot - bar) // 2))

    def labels(words: Sequence[str]) -> str:
        return "".join(
            (word if len(word) <= slot else "").center(bar).ljust(slot) for word in words
        )

    below = [text(labels([percent(share) for share in shares]), BOLD)] if slot >= 4 else []
    if height - len(below) >= 4:
        below.append(text(labels([str(n + 1) for n in range(len(shares))]), MUTED))
    values = [value for share in shares for value in [share] * bar + [None] * (slot - bar)]
    return [indent + line for line in bars(values, 1, height - len(below), GOOD) + below]
