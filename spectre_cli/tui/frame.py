"""One whole screen as lines. The dashboard and `--once` both show these."""

import textwrap

from rich.segment import Segment

from spectre_cli.tui.ascii import to_ascii
from spectre_cli.tui.layout import draw_panels
from spectre_cli.tui.lines import Line, centred, text
from spectre_cli.tui.margins import footer, header
from spectre_cli.tui.palette import MUTED
from spectre_cli.tui.panels.body import greyed
from spectre_cli.tui.view import Controls, DrafterView, Link, Past, View
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot

LEAST_WIDTH, LEAST_HEIGHT = 60, 22


def draw_frame(past: Past, link: Link, controls: Controls, width: int, height: int) -> list[Line]:
    """Exactly `height` lines of `width` cells."""
    above = header(past.latest, link, controls, width)
    body = _body(past, link, controls, width, height - len(above) - 1, height)
    of_drafter = isinstance(past.latest, DrafterSnapshot)
    lines = [*above, *body, footer(link, controls, width, of_drafter)][:height]
    if not controls.colour:
        lines = [list(Segment.remove_color(line)) for line in lines]
    return [to_ascii(line) for line in lines] if controls.ascii_only else lines


def _body(
    past: Past, link: Link, controls: Controls, width: int, rows: int, height: int
) -> list[Line]:
    if past.latest is None:
        waiting = "A server that is loading its models answers in a minute or a few."
        return _message([link.problem or "", "", waiting], width, rows)
    if width < LEAST_WIDTH or height < LEAST_HEIGHT:
        return _message([f"The panels need {LEAST_WIDTH}×{LEAST_HEIGHT} or more."], width, rows)
    if isinstance(past.latest, DrafterSnapshot):
        panels = draw_panels(DrafterView(past.latest, past, controls), width, rows)
    else:
        panels = draw_panels(View(past.latest, past, controls), width, rows)
    if link.silent_s is None:
        return panels
    return greyed(panels)


def _message(paragraphs: list[str], width: int, height: int) -> list[Line]:
    wrapped = [textwrap.wrap(each, max(1, width - 4)) or [""] for each in paragraphs]
    return centred([text(line, MUTED) for each in wrapped for line in each], width, max(0, height))
