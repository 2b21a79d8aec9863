"""Which panels a terminal of a given size shows, and where."""

from collections.abc import Callable
from typing import NamedTuple

from spectre_cli.tui import lines as ln
from spectre_cli.tui.lines import Body, Line, text
from spectre_cli.tui.palette import ACCENT, FAINT, TITLE
from spectre_cli.tui.panels import drafters, drafts, rounds, server, sharing, speed
from spectre_cli.tui.view import View

# By the server's role, and then by the key that zooms the panel.
PANELS: dict[str, dict[int, tuple[str, Callable[[View, int, int], Body]]]] = {
    "target": {
        1: ("Throughput", speed.throughput),
        2: ("Rounds", rounds.rounds),
        3: ("Rollback", drafts.rollback),
        4: ("Acceptance", drafts.acceptance),
        5: ("Drafters", drafters.drafters),
        6: ("Devices", server.devices),
        7: ("Events", server.events),
        8: ("Speed-up", speed.speedup),
        9: ("Requests", speed.requests),
        0: ("Target's time", speed.time_spent),
    },
    "drafter": {
        1: ("Targets", sharing.targets),
        2: ("Drafting", sharing.drafting),
        3: ("Native traffic", sharing.native),
        4: ("Cost to native traffic", sharing.native_cost),
        6: ("Devices", server.devices),
        7: ("Events", server.events),
    },
}


class Split(NamedTuple):
    is_row: bool
    weights: tuple[int, ...]
    parts: tuple["Split | int", ...]  # a number is a panel's key


def row(*parts: Split | int, widths: tuple[int, ...] = (1, 1)) -> Split:
    return Split(True, widths, parts)


def stack(*parts: Split | int, heights: tuple[int, ...]) -> Split:
    return Split(False, heights, parts)


# The weights are the cells that each part has at 80×24 and at 200×50.
COMPACT = {
    "target": stack(
        row(1, 6, widths=(49, 29)), 2, row(3, 4, widths=(49, 29)), 5, 7, heights=(5, 4, 5, 4, 3)
    ),
    "drafter": stack(1, 2, 3, 4, row(7, 6, widths=(49, 29)), heights=(5, 4, 4, 4, 4)),
}
WIDE = {
    "target": row(
        stack(1, 2, 3, 7, heights=(14, 12, 12, 9)),
        stack(row(8, 9), row(4, 0), 5, 6, heights=(14, 12, 12, 9)),
        widths=(116, 84),
    ),
    "drafter": stack(
        1,
        row(stack(2, 3, 4, heights=(1, 1, 1)), stack(6, 7, heights=(1, 2)), widths=(116, 84)),
        heights=(13, 34),
    ),
}
# Sizes are of the room for panels, which is three rows less than the terminal.
WIDE_FROM = (160, 35)
# Below this size a panel has a rule above it in place of a box, which saves a row.
BOXES_FROM = (90, 28)


def draw_panels(view: View, width: int, height: int) -> list[Line]:
    role, zoom = view.now.role, view.controls.zoom
    if zoom is not None and zoom in PANELS[role]:
        return _place(zoom, view, width, height, boxes=True)
    layout = WIDE if width >= WIDE_FROM[0] and height >= WIDE_FROM[1] else COMPACT
    boxes = width >= BOXES_FROM[0] and height >= BOXES_FROM[1]
    return _place(layout[role], view, width, height, boxes)


def _place(part: Split | int, view: View, width: int, height: int, boxes: bool) -> list[Line]:
    if isinstance(part, int):
        return _panel(part, view, width, height, boxes)
    if part.is_row:
        gap = 0 if boxes else ln.GAP
        widths = ln.divide(width - gap * (len(part.parts) - 1), part.weights)
        placed = zip(part.parts, widths, strict=True)
        return ln.beside([_place(each, view, cells, height, boxes) for each, cells in placed], gap)
    placed = zip(part.parts, ln.divide(height, part.weights), strict=True)
    return [line for each, rows in placed for line in _place(each, view, width, rows, boxes)]


def _panel(key: int, view: View, width: int, height: int, has_box: bool) -> list[Line]:
    title, draw = PANELS[view.now.role][key]
    inner = (width - 4, height - 2) if has_box else (width, height - 1)
    body = draw(view, *inner)
    lines = ln.block(body.lines, *inner)
    left = text("╭─" if has_box else "─", FAINT) + text(f" {key} ", ACCENT)
    left, right = left + text(f"{title} ", TITLE), text("╮" * has_box, FAINT)
    room = width - ln.width_of(left + right) - 2
    if notes := ln.clip(ln.listed(body.notes, room, "  "), room):
        right = text(" ") + notes + text(" ") + right
    top = left + text("─" * (width - ln.width_of(left + right)), FAINT) + right
    if not has_box:
        return [top, *lines]
    left, right, bottom = (text(each, FAINT) for each in ("│ ", " │", f"╰{'─' * (width - 2)}╯"))
    return [top, *(left + line + right for line in lines), bottom]
