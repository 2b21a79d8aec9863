"""Draws the monitor's screen at one moment of a recording, as a PNG.

    python docs/draw_monitor.py RECORDING docs/monitor.png [--at SECONDS] [--size 200x50]

The frame is the dashboard's own. As in many terminals, blocks and braille are drawn as shapes,
and the rest in DejaVu Sans Mono, which must be installed.
"""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.style import Style

from spectre_cli.tui.charts import BRAILLE, DOTS, EIGHTHS
from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.history import History
from spectre_cli.tui.lines import Line
from spectre_cli.tui.palette import BACKGROUND, FOREGROUND
from spectre_cli.tui.view import WINDOWS, Controls, FeedState
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.recording import Recording

FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, MARGIN = 20, 12, 24, 16


def paint(lines: list[Line], width: int) -> Image.Image:
    size = (width * CELL_WIDTH + 2 * MARGIN, len(lines) * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, BACKGROUND)
    pen = ImageDraw.Draw(image)
    regular = ImageFont.truetype("DejaVuSansMono.ttf", FONT_SIZE)
    bold = ImageFont.truetype("DejaVuSansMono-Bold.ttf", FONT_SIZE)
    for row, line in enumerate(lines):
        x, y = MARGIN, MARGIN + row * CELL_HEIGHT
        for segment in line:
            style = segment.style or Style()
            ink = style.color.get_truecolor().hex if style.color else FOREGROUND
            if style.reverse and segment.text:
                right = x + segment.cell_length * CELL_WIDTH - 1
                pen.rectangle((x, y, right, y + CELL_HEIGHT - 1), ink)
                ink = BACKGROUND
            for char in segment.text:
                if not paint_shape(pen, char, x, y, ink):
                    pen.text((x, y), char, ink, bold if style.bold else regular)
                x += cell_len(char) * CELL_WIDTH
    return image


def paint_shape(pen: ImageDraw.ImageDraw, char: str, x: int, y: int, ink: str) -> bool:
    if char in EIGHTHS[1:]:
        top = y + CELL_HEIGHT - EIGHTHS.index(char) * CELL_HEIGHT // 8
        pen.rectangle((x, top, x + CELL_WIDTH - 1, y + CELL_HEIGHT - 1), ink)
        return True
    if not 0 <= ord(char) - BRAILLE <= 0xFF:
        return False
    for column, bits in enumerate(DOTS):
        for row, bit in enumerate(bits):
            if (ord(char) - BRAILLE) & bit:
                left, top = x + column * CELL_WIDTH // 2 + 1, y + row * CELL_HEIGHT // 4 + 1
                pen.rectangle((left, top, left + 3, top + 3), ink)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--at", type=float, default=float("inf"), help="seconds in; default: end")
    parser.add_argument("--size", default="200x50", help="columns x rows")
    parser.add_argument("--window", choices=WINDOWS, default="1m")
    options = parser.parse_args()
    width, height = map(int, options.size.split("x"))

    history, first = History(), None
    for snapshot in Recording(options.recording):
        first = first or snapshot
        if snapshot.time - first.time > options.at:
            break
        history = history.extended(snapshot)
    feed = FeedState(first.target.url or options.recording.name)
    controls = Controls(window_s=WINDOWS[options.window])
    lines = draw_frame(history, feed, controls, width, height)
    paint(lines, width).save(options.picture, optimize=True)


if __name__ == "__main__":
    try:
        main()
    except SpectreError as error:
        raise SystemExit(f"error: {error}") from None
