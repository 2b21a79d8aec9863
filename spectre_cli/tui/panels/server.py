"""What targets and drafters both have: devices, and a log of events."""

from spectre_cli.reports.figures import clock, figure, percent
from spectre_cli.tui import lines as ln
from spectre_cli.tui.charts import bars, meter
from spectre_cli.tui.lines import GAP, Body, Line, muted, text
from spectre_cli.tui.palette import ACCENT, BAD, BOLD, DRAFT, MUTED, WARN
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.snapshot import DeviceLoad

CARD_WIDTH = 24
EVENT_STYLES = {"breaker": WARN, "restart": BAD, "settings": ACCENT}


def devices(view: View, width: int, height: int) -> Body:
    found = view.now.devices
    if not found:
        return Body(ln.centred(["no device reported"], width, height))
    across = min(len(found), max(1, (width + GAP) // (CARD_WIDTH + GAP)))
    starts = range(0, len(found), across)
    rows = height // len(starts)
    if rows < 2:
        return Body(ln.at_most([_card(view, device, width, 1)[0] for device in found], height))
    widths = ln.divide(width - GAP * (across - 1), [1] * across)
    lines = []
    for start in starts:
        cards = zip(found[start:], widths, strict=False)
        lines += ln.beside([ln.block(_card(view, d, w, rows), w, rows) for d, w in cards])
    return Body(lines)


def _card(view: View, device: DeviceLoad, width: int, height: int) -> list[Line]:
    style = ACCENT if "target" in device.roles else DRAFT
    name = text("+".join(device.roles), style + BOLD) + muted(f" {device.name}")
    load = text(f" {percent(device.load):>4}", BOLD)
    used, total = (size and size / 2**30 for size in (device.memory_used, device.memory_total))
    memory = text(f" {figure(used, '.1f')}", BOLD) + muted(f"/{figure(total, '.0f')}G")
    memory += text("" if device.power_w is None else f" {device.power_w:.0f}W", BOLD)
    if height == 1:
        return [ln.justified(name, load + memory, width)]
    share = (used or 0) / total if total else None
    return [
        ln.justified(name, load, width),
        *bars(view.series(f"load {device.name}", width), 1, height - 2, style),
        muted("mem ") + meter([(share, "■", style)], width - 4 - ln.width_of(memory)) + memory,
    ]


def events(view: View, width: int, height: int) -> Body:
    """The newest first."""
    kept = sorted(view.history.events, key=lambda event: event.time)
    if not kept:
        return Body(ln.centred(["nothing has happened yet"], width, height))
    lines = [
        muted(f"{clock(event.time)} ")
        + ln.fit(text(event.kind, EVENT_STYLES.get(event.kind, MUTED)), len("settings"))
        + text(f" {event.text}")
        for event in reversed(kept[-height:])
    ]
    return Body(lines, [muted(f"latest {len(lines)} of {len(kept)}")])
