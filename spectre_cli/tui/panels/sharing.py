"""On a drafter: the targets that it serves, its own traffic, and what drafting costs that."""

from collections.abc import Callable

from spectre_cli.reports import figures as show
from spectre_cli.reports.figures import count, figure, percent, rate
from spectre_cli.reports.notes import target_place
from spectre_cli.tui.charts import bars
from spectre_cli.tui.lines import Body, at_most, centred, fit, muted, text
from spectre_cli.tui.palette import BAD, BOLD, DRAFT, GOOD, NATIVE, WARN
from spectre_cli.tui.timeline import Timeline
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget

COLUMN_WIDTH = 9
LEAST_NAME_WIDTH, WIDEST_NAME = 40, 64
CHART_HEADING = "  time, of 100%"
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


def targets(view: View[DrafterSnapshot], width: int, height: int) -> Body:
    """Silent targets first, then the busiest."""
    served, link = view.now.targets, muted(view.now.link or "")
    if not served:
        return Body(centred(["no target is connected"], width, height), [link])
    columns = COLUMNS[: max(1, (width - LEAST_NAME_WIDTH) // COLUMN_WIDTH)]
    headings = "".join(heading.rjust(COLUMN_WIDTH) for heading, _ in columns)
    name_width = min(WIDEST_NAME, width - len(headings))
    spare = width - name_width - len(headings)
    has_chart = spare >= len(CHART_HEADING)
    lines = [muted(" " * name_width + headings + CHART_HEADING * has_chart)]
    for target in sorted(served, key=lambda each: (each.connected, -round(each.time_share, 1))):
        silence = text(f"✗ {show.duration(target.silent_s)} ", BAD)
        name = (text("● ", GOOD) if target.connected else silence) + muted(f"{target.number} ")
        name += text(show.model_name(target.model), BOLD)
        name += muted(" " + target_place(target, view.now).removeprefix("http://"))
        figures = "".join(read(target).rjust(COLUMN_WIDTH) for _, read in columns)
        line = fit(name, name_width) + text(figures, BOLD)
        if has_chart and len(lines) < height:
            shares = view.series(f"target {target.number}", spare - 2)
            line += text("  ") + bars(shares, 1, 1, DRAFT)[0]
        lines.append(line)
    return Body(at_most(lines, height), [text(show.plural(len(served), "target"), BOLD), link])


def drafting(view: View[DrafterSnapshot], width: int, height: int) -> Body:
    timeline, draft = Timeline(view, width, height), view.now.draft
    figures = [
        ("time", percent(draft.time_share)),
        ("requests", count(draft.requests)),
        ("KV", f"{count(draft.kv_tokens)} of {count(draft.kv_limit)}"),
        ("bad frames", count(view.now.totals.bad_frames)),
    ]
    lines = timeline.join(timeline.bars("drafting", DRAFT, percent), timeline.table(figures))
    return Body(lines, [muted(f"share of time, last {show.duration(view.controls.window_s)}")])


def native(view: View[DrafterSnapshot], width: int, height: int) -> Body:
    timeline, load = Timeline(view, width, height), view.now.native
    figures = [
        ("tok/s", rate(load.tokens_per_s)),
        ("running", count(load.running)),
        ("queued", count(load.queued)),
        ("time", percent(load.time_share)),
        ("KV", f"{count(load.kv_tokens)} of {count(view.now.kv_capacity)}"),
    ]
    lines = timeline.join(timeline.bars("tokens_per_s", NATIVE), timeline.table(figures))
    return Body(lines, [muted("tok/s of its own users")])


def native_cost(view: View[DrafterSnapshot], width: int, height: int) -> Body:
    timeline, cost, totals = Timeline(view, width, height), view.now.native_cost, view.now.totals
    busy_s = totals.native_seconds
    figures = [
        ("slowdown", figure(cost.slowdown, unit="×")),
        ("wait/step", show.latency(cost.delay_ms)),
        (
            "since start",
            figure(1 + totals.native_delay_seconds / busy_s if busy_s else None, unit="×"),
        ),
    ]
    lines = timeline.join(timeline.bars("native_delay_ms", WARN), timeline.table(figures))
    return Body(lines, [muted("ms that a native step waits for drafts")])
