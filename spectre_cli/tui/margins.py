"""The lines above and below the panels."""

from spectre_cli.tui.figures import clock, duration, labelled, model_name
from spectre_cli.tui.lines import Line, clip, listed, spread, text, width_of
from spectre_cli.tui.palette import ACCENT, BOLD, MUTED, REVERSE, WARN
from spectre_cli.tui.verdict import verdict_line
from spectre_cli.tui.view import Controls, Link
from spectre_runtime.telemetry.snapshot import Snapshot


def header(now: Snapshot | None, link: Link, controls: Controls, width: int) -> list[Line]:
    paused = text(" PAUSED ", WARN + REVERSE) + text(" ") if controls.paused else []
    brand = text("spectre", ACCENT + BOLD)
    first = spread(paused + verdict_line(now, link), brand, width)
    if now is None:
        return [first, spread([], [], width)]
    time = text(clock(now.time), MUTED)
    room = width - width_of(time) - 2
    context = [
        clip(text(model_name(now.target.model), BOLD), room // 2),
        labelled("mode", now.speculation.mode, ACCENT + BOLD),
        text(f"up {duration(now.time - now.started)}", MUTED) if now.started else [],
        text(link.source, MUTED),
    ]
    return [first, spread(text(" ") + listed(context, room), time, width)]


def footer(link: Link, controls: Controls, width: int) -> Line:
    activity = clip(text(link.activity or "", ACCENT), width // 3)
    if message := controls.notice or link.warning:
        return spread(text(f" {message}", WARN + BOLD), activity, width)
    keys = [
        _key("q", "quit"),
        _key("?", "help"),
        _key("p", "resume" if controls.paused else "pause"),
        _key("w", f"window {duration(controls.window_s)}"),
        text("read-only", MUTED) if controls.read_only else _key("m", "mode"),
        _key("0-9", "zoom") if controls.zoom is None else _key("esc", "back"),
    ]
    return spread(text(" ") + listed(keys, width - width_of(activity) - 2, "  "), activity, width)


def _key(key: str, meaning: str) -> Line:
    return text(key, ACCENT + BOLD) + text(f" {meaning}", MUTED)
