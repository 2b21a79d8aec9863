"""What clients feel: the batch, the queue and both latencies, each over time."""

from collections.abc import Callable
from operator import attrgetter

from rich.style import Style

from spectre_cli.reports.notes import old_rounds
from spectre_cli.tui.charts import bars
from spectre_cli.tui.figures import count, labelled, latency, percent
from spectre_cli.tui.lines import Line, divide, spread, text
from spectre_cli.tui.palette import ACCENT, KIND_STYLES, MUTED, WARN
from spectre_cli.tui.panels.body import Body
from spectre_cli.tui.view import View

Show = Callable[[float | None], str]

FIGURES: tuple[tuple[str, str, Show, Style], ...] = (
    ("running", "running", count, ACCENT),
    ("queued", "queued", count, WARN),
    ("first token", "ttft_ms", latency, KIND_STYLES["serial"]),
    ("per token", "tpot_ms", latency, KIND_STYLES["serial"]),
)


def draw(view: View, width: int, height: int) -> Body:
    target = view.now.target
    lines: list[Line] = []
    for (label, name, show, style), rows in zip(FIGURES, divide(height, [1] * 4), strict=True):
        values = view.series(width, attrgetter(name))
        peak = view.peak(attrgetter(name))
        is_old = show is latency and old_rounds(view.now)
        now = labelled(label, show(None if is_old else getattr(target, name)))
        lines.append(spread(now, text(f"peak {show(peak)}", MUTED), width))
        lines += bars(values, peak or 1, rows - 1, style)
    used, room = target.kv_tokens, target.kv_capacity
    share = used / room if used is not None and room else None
    return Body(lines, [text(f"KV {percent(share)} of {count(room)}", MUTED)])
