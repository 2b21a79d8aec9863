"""On a drafter: each target that it serves, the busiest first."""

from collections.abc import Callable

from spectre_cli.reports.notes import target_place
from spectre_cli.tui.charts import bars
from spectre_cli.tui.figures import count, duration, model_name, percent, plural, rate
from spectre_cli.tui.lines import Line, centred, fit, text
from spectre_cli.tui.palette import BAD, BOLD, DRAFT, GOOD, MUTED
from spectre_cli.tui.panels.body import Body
from spectre_cli.tui.view import DrafterView
from spectre_runtime.telemetry.drafter.snapshot import ServedTarget

COLUMN_WIDTH = 9
LEAST_NAME_WIDTH = 40
WIDEST_NAME = 64
# As many as fit are shown.
COLUMNS: tuple[tuple[str, Callable[[ServedTarget], str]], ...] = (
    ("requests", lambda target: count(target.requests)),
    ("time", lambda target: percent(target.time_share)),
    ("steps/s", lambda target: rate(target.steps_per_s)),
    ("refused", lambda target: count(target.totals.refusals)),
    ("context", lambda target: count(target.context_tokens)),
    ("steps", lambda target: count(target.totals.steps)),
    ("prefill", lambda target: count(target.totals.prefill_tokens)),
)


def draw(view: DrafterView, width: int, height: int) -> Body:
    targets, link = view.now.targets, text(view.now.link or "", MUTED)
    if not targets:
        return Body(centred([text("no target is connected", MUTED)], width, height), [link])
    columns = COLUMNS[: max(1, (width - LEAST_NAME_WIDTH) // COLUMN_WIDTH)]
    name_width = min(WIDEST_NAME, width - COLUMN_WIDTH * len(columns))
    chart_width = width - name_width - COLUMN_WIDTH * len(columns) - 2
    headings = "".join(heading.rjust(COLUMN_WIDTH) for heading, _ in columns)
    lines = [text(" " * name_width + headings + "  time, of 100%" * (chart_width >= 13), MUTED)]
    ordered = sorted(targets, key=lambda target: (target.connected, -round(target.time_share, 1)))
    for target in ordered[:height]:
        figures = "".join(read(target).rjust(COLUMN_WIDTH) for _, read in columns)
        chart = text("  ") + _chart(view, target, chart_width) if chart_width >= 13 else []
        lines.append(fit(_name(view, target), name_width) + text(figures, BOLD) + chart)
    if len(targets) >= height:
        lines[height - 1 :] = [text(f"and {len(targets) - height + 2} more", MUTED)]
    return Body(lines, [text(plural(len(targets), "target"), BOLD), link])


def _name(view: DrafterView, target: ServedTarget) -> Line:
    mark = text("● ", GOOD) if target.connected else text(f"✗ {duration(target.silent_s)} ", BAD)
    place = target_place(target, view.now).removeprefix("http://")
    name = text(f"{target.number} ", MUTED) + text(model_name(target.model), BOLD)
    return mark + name + text(f" {place}", MUTED)


def _chart(view: DrafterView, target: ServedTarget, width: int) -> Line:
    shares = view.series(width, lambda sample: sample.target_time_share.get(target.number))
    return bars(shares, 1, 1, DRAFT)[0]
