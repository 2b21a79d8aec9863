"""The Textual app: it owns the terminal and the keys, and redraws when something changed."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Resize
from textual.theme import Theme

from spectre_cli.tui.canvas import Canvas
from spectre_cli.tui.dialogs import HelpPage, ModePicker
from spectre_cli.tui.drafter_dialogs import Answered, AttachDialog, DetachDialog, DrafterControl
from spectre_cli.tui.feed import Feed
from spectre_cli.tui.frame import draw_frame
from spectre_cli.tui.layout import DRAFTER_PANELS, PANELS
from spectre_cli.tui.palette import BACKGROUND, FOREGROUND
from spectre_cli.tui.view import WINDOWS, Controls, Link, Past
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot
from spectre_runtime.telemetry.history import History
from spectre_runtime.telemetry.snapshot import Snapshot
from spectre_runtime.tuning import Mode

TICK_S = 0.25
NOTICE_S = 4.0
THEME = Theme("spectre", "#6cb6ff", background=BACKGROUND, foreground=FOREGROUND, surface="#1a1f2e")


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
        *((str(number), f"zoom({number})") for number in PANELS),
    ]

    def __init__(
        self,
        feed: Feed,
        controls: Controls,
        set_mode: Callable[[Mode], object] | None = None,
        drafters: DrafterControl | None = None,
    ) -> None:
        # Without colour, the terminal's own foreground and background are left alone.
        super().__init__(ansi_color=not controls.colour)
        self.register_theme(THEME)
        self.theme = THEME.name if controls.colour else "ansi-dark"
        self.set_class(controls.ascii_only, "ascii")
        self._feed = feed
        self._controls = replace(controls, read_only=set_mode is None)
        self._set_mode = set_mode
        self._drafters = drafters
        self._history = History()
        self._past = Past.of(self._history)
        self._link: Link = feed.link()
        self._canvas = Canvas()
        self._notice_until = 0.0

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        self.set_interval(TICK_S, self.catch_up)
        self.catch_up()

    def on_resize(self, event: Resize) -> None:
        self.call_after_refresh(self._draw)

    def catch_up(self) -> None:
        try:
            snapshots = self._feed.take(self._controls.paused)
        except SpectreError as error:
            self.exit(error)
            return
        for snapshot in snapshots:
            self._history.add(snapshot)
        link = self._feed.link()
        if not self._controls.paused and (snapshots or link != self._link):
            self._past, self._link = Past.of(self._history), link
            self._draw()
        if self._controls.notice and time.monotonic() > self._notice_until:
            self._change(notice=None)

    def action_pause(self) -> None:
        self._past, self._link = Past.of(self._history), self._feed.link()
        self._change(paused=not self._controls.paused)

    def action_window(self, step: int) -> None:
        windows = list(WINDOWS.values())
        index = windows.index(self._controls.window_s) + step
        self._change(window_s=windows[index % len(windows)])

    def action_zoom(self, number: int | None) -> None:
        if number is None or number in (DRAFTER_PANELS if self._shows_drafter else PANELS):
            self._change(zoom=None if number == self._controls.zoom else number)

    def action_help(self) -> None:
        self.push_screen(HelpPage(self._controls.ascii_only, self._shows_drafter))

    def action_pick_mode(self) -> None:
        if target := self._target_to_change("the mode", self._set_mode is not None):
            self.push_screen(ModePicker(target.speculation.mode), self._mode_picked)

    def action_attach(self) -> None:
        if self._target_to_change("the drafters", bool(self._drafters)) and self._drafters:
            self.push_screen(AttachDialog(self._drafters, self._controls.ascii_only))

    def action_detach(self) -> None:
        target = self._target_to_change("the drafters", bool(self._drafters))
        if target and not target.drafters:
            self._tell("The target has no drafter.")
        elif target and self._drafters:
            ascii_only = self._controls.ascii_only
            self.push_screen(DetachDialog(self._drafters, ascii_only, target.drafters))

    def on_answered(self, message: Answered) -> None:
        self._tell(message.notice)

    @property
    def _shows_drafter(self) -> bool:
        return isinstance(self._history.latest, DrafterSnapshot)

    def _target_to_change(self, what: str, is_allowed: bool) -> Snapshot | None:
        """If there is none, it says why."""
        latest = self._history.latest
        if isinstance(latest, DrafterSnapshot):
            self._tell(f"This is a drafter. A target's monitor changes {what}.")
        elif not is_allowed:
            self._tell(f"This monitor is read-only: it cannot change {what}.")
        elif latest is None:
            self._tell("The server has not answered yet.")
        else:
            return latest
        return None

    def _mode_picked(self, mode: Mode | None) -> None:
        if mode is not None and self._set_mode is not None:
            self._tell(f"Asking for mode {mode}…")
            # Not a Textual worker: quitting would wait for its request to time out.
            threading.Thread(target=self._ask, args=[self._set_mode, mode], daemon=True).start()

    def _ask(self, set_mode: Callable[[Mode], object], mode: Mode) -> None:
        try:
            set_mode(mode)
        except SpectreError as error:
            self.post_message(Answered(str(error)))
        else:
            self.post_message(Answered(f"The mode is now {mode}."))

    def _tell(self, notice: str) -> None:
        self._notice_until = time.monotonic() + NOTICE_S
        self._change(notice=notice)

    def _change(self, **changes: Any) -> None:
        self._controls = replace(self._controls, **changes)
        self._draw()

    def _draw(self) -> None:
        self._canvas.show(draw_frame(self._past, self._link, self._controls, *self.size))
