"""The lines above and below the panels."""

from spectre_cli.tui.figures import clock, duration, labelled, model_name
from spectre_cli.tui.lines import Line, clip, listed, spread, text, width_of
from spectre_cli.tui.palette import ACCENT, BOLD, MUTED, REVERSE, WARN
from spectre_cli.tui.verdict import verdict_line
from spectre_cli.tui.view import Controls, Link
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot


def header(now: AnySnapshot | None, link: Link, controls: Controls, width: int) -> list[Line]:
    paused = text(" PAUSED ", WARN + REVERSE) + text(" ") if controls.paused else []
    brand = text("spectre", ACCENT + BOLD)
    first = spread(paused + verdict_line(now, link), brand, width)
    if now is None:
        return [first, spread([], [], width)]
    time = text(clock(now.time), MUTED)
    room = width - width_of(time) - 2
    if isinstance(now, DrafterSnapshot):
        model, role = now.model, text("borrowed " * now.borrowed + "drafter", ACCENT + BOLD)
    else:
        model, role = now.target.model, labelled("mode", now.speculation.mode, ACCENT + BOLD)
    replicas = 0 if isinstance(now, DrafterSnapshot) else len(now.replicas)
    context = [
        clip(text(model_name(model), BOLD), room // 2),
        role,
        text(f"{replicas} replicas", MUTED) if replicas else [],
        text(f"up {duration(now.time - now.started)}", MUTED) if now.started else [],
        text(link.source, MUTED),
    ]
    return [first, spread(text(" ") + listed(context, room), time, width)]


def footer(link: Link, controls: Controls, width: int, of_drafter: bool = False) -> Line:
    activity = clip(text(link.activity or "", ACCENT), width // 3)
    if message := controls.notice or link.warning:
        return spread(text(f" {message}", WARN + BOLD), activity, width)
    can_change = not (controls.read_only or of_drafter)
    keys = [
        _key("q", "quit"),
        _key("?", "help"),
        _key("p", "resume" if controls.paused else "pause"),
        _key("w", f"window {duration(controls.window_s)}"),
        _key("m", "mode") if can_change else [] if of_drafter else text("read-only", MUTED),
        _key("0-9", "zoom") if controls.zoom is None else _key("esc", "back"),
        *([_key("a", "attach"), _key("d", "detach")] if can_change else []),
    ]
    return spread(text(" ") + listed(keys, width - width_of(activity) - 2, "  "), activity, width)


def _key(key: str, meaning: str) -> Line:
    return text(key, ACCENT + BOLD) + text(f" {meaning}", MUTED)
