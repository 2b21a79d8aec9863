"""Each drafter: its breaker and link, its own users, and how drafts share it with them."""

from spectre_cli.reports.notes import is_drafting
from spectre_cli.tui.charts import bars, meter
from spectre_cli.tui.figures import count, labelled, latency, model_name, percent, plural, rate
from spectre_cli.tui.lines import Line, beside, block, centred, divide, fit, listed, spread, text
from spectre_cli.tui.palette import BAD, BOLD, DRAFT, GOOD, MUTED, NATIVE, WARN
from spectre_cli.tui.panels.body import GAP, Body
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.history import Sample
from spectre_runtime.telemetry.snapshot import Drafter

LEAST_ROWS = 3
DRAFT_MARK, NATIVE_MARK = "■", "□"


def draw(view: View, width: int, height: int) -> Body:
    drafters = view.now.drafters
    if not drafters:
        alone = ": lookup drafts alone" if view.now.speculation.uses_lookup else ""
        return Body(centred([text(f"no drafter{alone}", MUTED)], width, height))
    legend = [text(f"{DRAFT_MARK} draft", DRAFT), text(f"{NATIVE_MARK} native", NATIVE)]
    if len(drafters) == 1:
        name = text(model_name(drafters[0].model or drafters[0].endpoint), BOLD)
        return Body(_details(view, drafters[0], width, height), [name, *legend])
    rows = height // len(drafters)
    if rows <= LEAST_ROWS:
        return Body(_summaries(drafters, width, height), [text("zoom for more", MUTED)])
    lines: list[Line] = []
    for number, drafter in enumerate(drafters, 1):
        lines.append(_name(number, drafter) + text(f"  {drafter.url or drafter.endpoint}", MUTED))
        lines += block(_details(view, drafter, width, rows - 1), width, rows - 1)
    return Body(lines, legend)


def _summaries(drafters: list[Drafter], width: int, height: int) -> list[Line]:
    """A line for each, those in trouble first."""
    numbered = sorted(enumerate(drafters, 1), key=lambda pair: is_drafting(pair[1]))
    lines = [
        fit(_name(number, drafter), width // 4)
        + text(" ")
        + listed([*_breaker(drafter, brief=True), *_native(drafter)], width - width // 4 - 1)
        for number, drafter in numbered
    ]
    if len(lines) > height:
        lines[height - 1 :] = [text(f"and {len(lines) - height + 1} more", MUTED)]
    return lines


def _details(view: View, drafter: Drafter, width: int, height: int) -> list[Line]:
    link = labelled("link", latency(drafter.link_ms if drafter.connected else None))
    compressed = f"{drafter.compressed_requests} of {drafter.requests}"
    compression = labelled("compressed", compressed)
    state = listed([*_breaker(drafter), link], width)
    if height < 5:
        halves = divide(width - GAP, [1, 1])
        shares = [[_time(drafter, halves[0], brief=True)], [_kv(drafter, halves[1], brief=True)]]
        return [state, listed([*_native(drafter), compression], width), *beside(shares, GAP)]
    setting = text(f"compression {view.now.speculation.compression}", MUTED)
    lines = [
        state,
        listed([*_native(drafter), compression, setting], width),
        _time(drafter, width),
        _kv(drafter, width),
    ]
    return lines + (_charts(view, drafter, width, height - 4) if height >= 6 else [])


def _breaker(drafter: Drafter, brief: bool = False) -> list[Line]:
    mark, state, style = {
        "closed": ("●", "closed", GOOD),
        "half_open": ("◐", "HALF OPEN", WARN),
        "open": ("○", "OPEN", BAD),
    }[drafter.breaker]
    parts = [text(f"{mark} breaker {state}", style + BOLD)]
    if drafter.refusal:
        return [text(f"✗ refused: {drafter.refusal}", BAD + BOLD)]
    if drafter.draining:
        return [text("stopping" if drafter.connected else "stopped", MUTED + BOLD)]
    if not drafter.connected:  # nothing is sent to it, whatever the breaker's state
        return [text("✗ not connected", BAD + BOLD), *(parts if drafter.breaker == "open" else [])]
    if drafter.misses or not brief:
        parts.append(
            text(plural(drafter.misses, "miss", "misses"), WARN if drafter.misses else MUTED)
        )
    if drafter.retry_in_rounds is not None:
        parts.append(text(f"retry in {plural(drafter.retry_in_rounds, 'round')}", WARN))
    if drafter.shares_device and not brief:
        parts.append(text("shares the target's device", MUTED))
    return parts


def _native(drafter: Drafter) -> list[Line]:
    native = drafter.native
    return [
        text("native ", NATIVE) + text(count(native.running), BOLD) + text(" running", MUTED),
        text(count(native.queued), BOLD) + text(" queued", MUTED),
        text(rate(native.tokens_per_s), BOLD) + text(" tok/s", MUTED),
    ]


def _time(drafter: Drafter, width: int, brief: bool = False) -> Line:
    shares = drafter.draft_time_share, drafter.native.time_share
    return _split("time", shares, (percent(shares[0]), percent(shares[1]), ""), width, brief)


def _kv(drafter: Drafter, width: int, brief: bool = False) -> Line:
    draft, native, room = drafter.draft_kv_tokens, drafter.native.kv_tokens, drafter.kv_capacity
    shares = ((draft or 0) / room, (native or 0) / room) if room else (None, None)
    return _split("KV", shares, (count(draft), count(native), f" of {count(room)}"), width, brief)


def _split(
    label: str,
    shares: tuple[float | None, float | None],
    words: tuple[str, str, str],
    width: int,
    brief: bool,
) -> Line:
    figures = (
        text(f" {words[0]:>5} ", DRAFT + BOLD)
        + text("+" if brief else "draft", MUTED)
        + text(f" {words[1]}" if brief else f" {words[1]:>5} ", NATIVE + BOLD)
        + text(words[2] if brief else f"native{words[2]}", MUTED)
    )
    name = f"{label} " if brief else label.ljust(5)
    cells = width - len(name) - (13 + len(words[2]) if brief else 34)
    parts = [(shares[0], DRAFT_MARK, DRAFT), (shares[1], NATIVE_MARK, NATIVE)]
    return fit(text(name, MUTED) + meter(parts, cells) + figures, width)


def _charts(view: View, drafter: Drafter, width: int, height: int) -> list[Line]:
    left, right = divide(width - GAP, [1, 1])
    drafting = view.series(left, lambda sample: sample.draft_time_share.get(drafter.endpoint))

    def native_rate(sample: Sample) -> float | None:
        return sample.native_tokens_per_s.get(drafter.endpoint)

    native, peak = view.series(right, native_rate), view.peak(native_rate)
    return beside(
        [
            [
                spread(text("time spent drafting", MUTED), text("of 100%", MUTED), left),
                *bars(drafting, 1, height - 1, DRAFT),
            ],
            [
                spread(text("native tok/s", MUTED), text(f"peak {rate(peak)}", MUTED), right),
                *bars(native, peak or 1, height - 1, NATIVE),
            ],
        ],
        GAP,
    )


def _name(number: int, drafter: Drafter) -> Line:
    return text(f"{number} ", MUTED) + text(model_name(drafter.model or drafter.endpoint), BOLD)
