"""The help page, and the dialogs that change a server."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from spectre_cli.reports.figures import model_name
from spectre_cli.reports.printing import plain_text
from spectre_cli.tui.lines import LONGEST_TEXT
from spectre_cli.tui.palette import ACCENT, BOLD, MUTED, WARN
from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.snapshot import Drafter
from spectre_runtime.tuning import MODES, Mode

Tell = Callable[[str], None]  # shows a notice in the footer

HELP = (
    ("p, space", "pause the screen; collecting and recording go on"),
    ("w, W", "a longer or shorter time window"),
    ("m", "change the server's mode"),
    ("a, d", "attach or detach a drafter"),
    ("0-9", "fill the screen with that panel; again or esc to return"),
    ("", "8 speed-up, 9 requests and 0 time open at any size"),
    ("q", "quit; the server keeps running"),
    ("", ""),
    ("P parallel", "nobody waits; a rolled-back request gains one token"),
    ("O ordinary", "the target waits for repaired drafts"),
    ("S serial", "nothing is drafted ahead"),
    ("- plain", "no drafts"),
    ("γ", "tokens verified for each request in a round"),
    ("r, r*", "share of the batch rolled back; parallel pays below r*"),
    ("T_D, T_T", "one draft step; one verification"),
    ("L", "tokens that a request gains from a valid draft"),
    ("branch", "a draft made ahead from the drafter's runner-up token"),
    ("lookup", "drafts taken from text that the target has already seen"),
    ("head", "the target's own draft layer: MTP or EAGLE"),
    ("native", "the drafter's own users"),
    ("breaker", "opens, and stops drafting, after missed replies"),
)
MODE_MEANINGS: dict[Mode, str] = {
    "auto": "the planner picks the kind of round and its width",
    "hybrid": "parallel while r is at most r*, else ordinary",
    "ordinary": "always wait for repaired drafts",
    "parallel": "never wait",
    "serial": "draft, then verify",
    "off": "plain decoding",
}
DRAFTER_HELP = (
    *HELP[:2],
    ("1-4, 6, 7", "fill the screen with that panel; again or esc to return"),
    ("q", "quit; the server keeps running"),
    ("", ""),
    ("native", "the drafter's own users"),
    ("time", "share of the last 10 s; a step for several targets"),
    ("", "counts for each of them"),
    ("refused", "requests turned away for want of room"),
    ("wait/step", "how long drafting holds up a native step"),
    ("slowdown", "native steps with those waits, over without"),
)


class HelpPage(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [("escape,question_mark,h,q,enter", "dismiss")]

    def __init__(self, role: str) -> None:
        super().__init__()
        self._terms = DRAFTER_HELP if role == "drafter" else HELP

    def compose(self) -> ComposeResult:
        rows = [Text.assemble((term.ljust(12), ACCENT + BOLD), says) for term, says in self._terms]
        page = Static(Text("\n").join(rows), classes="dialog")
        page.border_title, page.border_subtitle = "Help", "esc closes"
        yield page


class ChangeDialog(ModalScreen[None]):
    """Nothing changes until Enter, so that a stray key cannot steer a server.

    `change` takes what was typed or picked, and returns the outcome. The dialog stays open to show
    a failure. If it is closed meanwhile, the footer tells the outcome.
    """

    BINDINGS: ClassVar[list[BindingType]] = [("escape,m,q", "dismiss")]

    def __init__(
        self,
        title: str,
        field: Input | OptionList,
        hint: str,
        waiting: str,
        change: Callable[[str], str],
        tell: Tell,
    ) -> None:
        super().__init__()
        self._waiting, self._change, self._tell = waiting, change, tell
        self._note = Static(Text(hint, MUTED))
        self._box = Vertical(field, self._note, classes="dialog")
        self._box.border_title, self._box.border_subtitle = title, "enter applies, esc closes"
        self._is_waiting = False

    def compose(self) -> ComposeResult:
        yield self._box

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._start(event.value.strip())

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._start(event.option_id or "")

    def _start(self, choice: str) -> None:
        app = self.app

        def run() -> None:
            try:
                app.call_later(self._finish, self._change(choice), failed=False)
            except SpectreError as error:
                app.call_later(self._finish, str(error), failed=True)

        if choice and not self._is_waiting:
            self._is_waiting = True
            self._note.update(Text(_printable(f"{self._waiting} {choice}."), MUTED))
            # Not a Textual worker: quitting would wait for its request to time out.
            threading.Thread(target=run, daemon=True).start()

    def _finish(self, outcome: str, failed: bool) -> None:
        self._is_waiting = False
        if failed and self.is_active:
            self._note.update(Text(_printable(outcome), WARN + BOLD))
            return
        self._tell(outcome)
        if self.is_active:
            self.dismiss()


def mode(set_mode: Callable[[str], object], current: Mode, tell: Tell) -> ChangeDialog:
    def change(picked: str) -> str:
        set_mode(picked)
        return f"The mode is now {picked}."

    rows = [Option(Text.assemble((m.ljust(10), BOLD), MODE_MEANINGS[m]), id=m) for m in MODES]
    field = OptionList(*rows, compact=True)
    field.highlighted = MODES.index(current)
    hint = "It takes effect from the next round."
    return ChangeDialog(f"Mode, now {current}", field, hint, "Asking for mode", change, tell)


def attach(client: Client, tell: Tell) -> ChangeDialog:
    def change(address: str) -> str:
        attached = client.attach(address)
        name = model_name(attached.model or attached.endpoint)
        return f"{name} was attached already." if attached.was_attached else f"Attached {name}."

    example, hint = "tcp://HOST:PORT or http://HOST:PORT", "Its link's address, or its HTTP URL."
    field = Input(placeholder=example, max_length=LONGEST_TEXT, compact=True)
    return ChangeDialog("Attach a drafter", field, hint, "Checking and measuring", change, tell)


def detach(client: Client, drafters: Sequence[Drafter], tell: Tell) -> ChangeDialog:
    def change(endpoint: str) -> str:
        return f"Detached {client.detach(endpoint).endpoint}."

    field = OptionList(compact=True)
    # A pool goes as a whole.
    for endpoint, size in Counter(d.pool or d.endpoint for d in drafters).items():
        model = next(d.model for d in drafters if (d.pool or d.endpoint) == endpoint)
        name = _printable(model_name(model)) + (f", {size} drafters  " if size > 1 else "  ")
        field.add_option(Option(Text.assemble((name, BOLD), _printable(endpoint)), id=endpoint))
    field.highlighted = 0
    hint = "Its requests move to the other drafters, or go on without one."
    return ChangeDialog("Detach a drafter", field, hint, "Detaching", change, tell)


def _printable(words: str) -> str:
    return plain_text(words[:LONGEST_TEXT])
