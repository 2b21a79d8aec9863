"""The Textual app: it owns the terminal and the keys, and redraws when something changed."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.geometry import Region
from textual.strip import Strip
from textual.theme import Theme
from textual.widget import Widget

from spectre_cli.tui import dialogs
from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.history import History
from spectre_cli.tui.layout import PANELS
from spectre_cli.tui.lines import Line, in_ascii
from spectre_cli.tui.palette import BACKGROUND, FOREGROUND
from spectre_cli.tui.view import WINDOWS, Controls, SnapshotFeed
from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.snapshot import Snapshot

TICK_S = 0.25
NOTICE_S = 4.0
THEME = Theme("spectre", "#6cb6ff", background=BACKGROUND, foreground=FOREGROUND, surface="#1a1f2e")


class Canvas(Widget):
    """Shows ready-made lines, and repaints only those that changed."""

    _lines: Sequence[Line] = ()

    def show(self, lines: list[Line]) -> None:
        before, self._lines = self._lines, lines
        if changed := [y for y, line in enumerate(lines) if [line] != before[y : y + 1]]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else []
        return Strip(line).apply_style(self.rich_style).adjust_cell_length(self.size.width)


class AsciiFilter(LineFilter):
    def apply(self, segments: Line, background: object) -> Line:
        return in_ascii(segments)


class MonitorApp(App[SpectreError | None]):
    """`run` returns the error that ended it, if one did. Without `set_mode` it is read-only."""

    CSS_PATH = "monitor.tcss"
    TITLE = "spectre monitor"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
        ("question_mark,h,f1", "help"),
        ("p,space", "pause"),
        ("w", "window(1)"),
        ("W", "window(-1)"),
        ("m", "pick_mode"),
        ("a", "attach"),
        ("d", "detach"),
        ("escape", "zoom(None)"),
        *((str(key), f"zoom({key})") for key in range(10)),
    ]

    def __init__(
        self,
        feed: SnapshotFeed,
        controls: Controls,
        set_mode: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> None:
        # With ANSI colours, Textual's NO_COLOR leaves the terminal's own colours alone.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.register_theme(THEME)
        self.theme = "ansi-dark" if self.no_color else THEME.name
        self._feed, self._set_mode, self._client = feed, set_mode, client
        self._controls = replace(controls, read_only=set_mode is None)
        self._ascii_filters = [AsciiFilter()] if controls.ascii_only else []
        self._history = History()
        self._shown = self._history, feed.state()  # which a pause holds still
        self._canvas = Canvas()
        self._notice_until = 0.0

    def compose(self) -> ComposeResult:
        yield self._canvas

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii_filters]

    def on_mount(self) -> None:
        self.set_interval(TICK_S, self.catch_up)
        self.catch_up()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def catch_up(self) -> None:
        try:
            snapshots = self._feed.take(self._controls.paused)
        except SpectreError as error:
            self.exit(error)
            return
        self._history = reduce(History.extended, snapshots, self._history)
        latest = self._history, self._feed.state()
        if not self._controls.paused and latest != self._shown:
            self._shown = latest
            self._draw()
        if self._controls.notice and time.monotonic() > self._notice_until:
            self._draw(notice=None)

    def action_pause(self) -> None:
        self._shown = self._history, self._feed.state()
        self._draw(paused=not self._controls.paused)

    def action_window(self, step: int) -> None:
        windows = list(WINDOWS.values())
        self._draw(window_s=windows[(windows.index(self._controls.window_s) + step) % len(windows)])

    def action_zoom(self, key: int | None) -> None:
        if key is None or key in PANELS[self._role]:
            self._draw(zoom=None if key == self._controls.zoom else key)

    def action_help(self) -> None:
        self.push_screen(dialogs.HelpPage(self._role))

    def action_pick_mode(self) -> None:
        if (target := self._target_to_change("the mode")) and self._set_mode:
            self.push_screen(dialogs.mode(self._set_mode, target.speculation.mode, self._tell))

    def action_attach(self) -> None:
        if self._target_to_change("the drafters") and self._client:
            self.push_screen(dialogs.attach(self._client, self._tell))

    def action_detach(self) -> None:
        target = self._target_to_change("the drafters")
        if target and not target.drafters:
            self._tell("The target has no drafter.")
        elif target and self._client:
            self.push_screen(dialogs.detach(self._client, target.drafters, self._tell))

    @property
    def _role(self) -> str:
        return self._history.latest.role if self._history.latest else "target"

    def _target_to_change(self, what: str) -> Snapshot | None:
        """If there is none, it says why."""
        if self._role == "drafter":
            self._tell(f"This is a drafter. A target's monitor changes {what}.")
        elif self._controls.read_only:
            self._tell(f"This monitor is read-only: it cannot change {what}.")
        elif isinstance(self._history.latest, Snapshot):
            return self._history.latest
        else:
            self._tell("The server has not answered yet.")
        return None

    def _tell(self, notice: str) -> None:
        self._notice_until = time.monotonic() + NOTICE_S
        self._draw(notice=notice)

    def _draw(self, **changes: Any) -> None:
        self._controls = replace(self._controls, **changes)
        self._canvas.show(draw_frame(*self._shown, self._controls, *self.size))
