"""A target's drafters: each one's breaker and link, and how drafts share it with its own users."""

from spectre_cli.reports.figures import count, latency, model_name, percent, plural, rate
from spectre_cli.reports.notes import earnings, is_drafting, local_sources
from spectre_cli.tui import lines as ln
from spectre_cli.tui.charts import bars, meter
from spectre_cli.tui.lines import Body, Line, labelled, listed, muted, text
from spectre_cli.tui.palette import BAD, BOLD, DRAFT, GOOD, MUTED, NATIVE, WARN
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot

LEAST_ROWS = 3
LEGEND = (text("■ draft", DRAFT), text("□ native", NATIVE))
BREAKERS = {
    "closed": text("● breaker closed", GOOD + BOLD),
    "half_open": text("◐ breaker HALF OPEN", WARN + BOLD),
    "open": text("○ breaker OPEN", BAD + BOLD),
}


def drafters(view: View[Snapshot], width: int, height: int) -> Body:
    numbered = list(enumerate(view.now.drafters, 1))
    if not numbered:
        return Body(_local(view.now, width), [muted("no remote drafter")])
    if len(numbered) == 1:
        (drafter,) = view.now.drafters
        return Body(_details(view, drafter, width, height), [_name(drafter), *LEGEND])
    rows = height // len(numbered) - 1
    lines: list[Line] = []
    if rows < LEAST_ROWS:  # a line for each, those in trouble first
        for number, drafter in sorted(numbered, key=lambda pair: is_drafting(pair[1])):
            name = ln.fit(muted(f"{number} ") + _name(drafter), width // 4) + text(" ")
            state = [*_breaker(drafter, brief=True), *_native(drafter)]
            lines.append(name + listed(state, width - ln.width_of(name)))
        return Body(ln.at_most(lines, height), [muted("zoom for more")])
    for number, drafter in numbered:
        place = muted(f"  {drafter.url or drafter.endpoint}")
        lines.append(muted(f"{number} ") + _name(drafter) + place)
        lines += ln.block(_details(view, drafter, width, rows), width, rows)
    return Body(lines, LEGEND)


def _local(now: Snapshot, width: int) -> list[Line]:
    """The sources in the target's own process."""
    return [
        listed([labelled(name.ljust(6), state), *map(text, earnings(name, now.totals))], width)
        for name, state in local_sources(now.speculation).items()
    ]


def _name(drafter: Drafter) -> Line:
    return text(model_name(drafter.model or drafter.endpoint), BOLD)


def _details(view: View[Snapshot], drafter: Drafter, width: int, height: int) -> list[Line]:
    link = labelled("link", latency(drafter.link_ms if drafter.connected else None))
    compressed = labelled("compressed", f"{drafter.compressed_requests} of {drafter.requests}")
    setting = muted(f"compression {view.now.speculation.compression}")
    lines = [
        listed([*_breaker(drafter), link], width),
        listed([*_native(drafter), compressed, setting], width),
    ]
    left, right = ln.divide(width - ln.GAP, [1, 1])
    time = drafter.draft_time_share, drafter.native.time_share
    kv, room = (drafter.draft_kv_tokens, drafter.native.kv_tokens), drafter.kv_capacity
    if height < 5:
        halves = [_use("time", *time, 1, left, True)], [_use("KV", *kv, room, right, True)]
        return lines + ln.beside(halves)
    lines += [_use("time", *time, 1, width, False), _use("KV", *kv, room, width, False)]
    if height < 6:
        return lines
    native = f"native {drafter.endpoint}"
    peak = view.peak(native)
    drafting_chart = [
        ln.spread(muted("time spent drafting"), muted("of 100%"), left),
        *bars(view.series(f"drafting {drafter.endpoint}", left), 1, height - 5, DRAFT),
    ]
    native_chart = [
        ln.spread(muted("native tok/s"), muted(f"peak {rate(peak)}"), right),
        *bars(view.series(native, right), peak or 1, height - 5, NATIVE),
    ]
    return lines + ln.beside([drafting_chart, native_chart])


def _breaker(drafter: Drafter, brief: bool = False) -> list[Line]:
    parts, misses = [BREAKERS[drafter.breaker]], drafter.misses
    if drafter.refusal:
        return [text(f"✗ refused: {drafter.refusal}", BAD + BOLD)]
    if drafter.draining:
        return [text("stopping" if drafter.connected else "stopped", MUTED + BOLD)]
    if not drafter.connected:  # nothing is sent to it, whatever the breaker's state
        return [text("✗ not connected", BAD + BOLD), *(parts if drafter.breaker == "open" else [])]
    if misses or not brief:
        parts.append(text(plural(misses, "miss", "misses"), WARN if misses else MUTED))
    if drafter.retry_in_rounds is not None:
        parts.append(text(f"retry in {plural(drafter.retry_in_rounds, 'round')}", WARN))
    if drafter.shares_device and not brief:
        parts.append(muted("shares the target's device"))
    return parts


def _native(drafter: Drafter) -> list[Line]:
    native = drafter.native
    return [
        text("native ", NATIVE) + text(count(native.running), BOLD) + muted(" running"),
        text(count(native.queued), BOLD) + muted(" queued"),
        text(rate(native.tokens_per_s), BOLD) + muted(" tok/s"),
    ]


def _use(
    name: str, draft: float | None, native: float | None, room: int | None, width: int, brief: bool
) -> Line:
    """How time or KV divides between draft and native work."""
    show, of = (percent, "") if name == "time" else (count, f" of {count(room)}")
    drafts = text(f" {show(draft):>5} ", DRAFT + BOLD)
    if brief:
        label, cells = f"{name} ", 13 + len(of)
        figures = drafts + muted("+ ") + text(show(native), NATIVE + BOLD)
    else:
        label, cells = name.ljust(5), 34
        figures = drafts + labelled("draft", f"{show(native):>5}", NATIVE + BOLD) + muted(" native")
    parts = [((draft or 0) / room, "■", DRAFT), ((native or 0) / room, "□", NATIVE)] if room else []
    bar = meter(parts, width - len(label) - cells)
    return ln.fit(muted(label) + bar + figures + muted(of), width)
