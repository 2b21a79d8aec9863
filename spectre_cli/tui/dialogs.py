"""The help page and the mode picker."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from spectre_cli.tui.ascii import ascii_text
from spectre_cli.tui.palette import ACCENT, BOLD
from spectre_runtime.tuning import MODES, Mode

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
    ("", ""),
    ("γ", "tokens verified for each request in a round"),
    ("r, r*", "share of the batch rolled back; parallel pays below r*"),
    ("T_D, T_T", "one draft step; one verification"),
    ("L", "tokens that a request gains from a valid draft"),
    ("branch", "a draft made ahead from the drafter's runner-up token"),
    ("lookup", "drafts taken from text that the target has already seen"),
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

    def __init__(self, ascii_only: bool, of_drafter: bool = False) -> None:
        super().__init__()
        self._terms = DRAFTER_HELP if of_drafter else HELP
        self._spell = ascii_text if ascii_only else str

    def compose(self) -> ComposeResult:
        rows = [
            Text.assemble((self._spell(term).ljust(12), ACCENT + BOLD), meaning)
            for term, meaning in self._terms
        ]
        page = Static(Text("\n").join(rows), classes="dialog")
        page.border_title, page.border_subtitle = "Help", "esc closes"
        yield page


class ModePicker(ModalScreen[Mode | None]):
    """Nothing changes until Enter, so that a stray key cannot steer a server."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape,m,q", "dismiss")]

    def __init__(self, current: Mode) -> None:
        super().__init__()
        self._current = current

    def compose(self) -> ComposeResult:
        rows = [Text.assemble((mode.ljust(10), BOLD), MODE_MEANINGS[mode]) for mode in MODES]
        options = OptionList(*rows, classes="dialog")
        options.highlighted = MODES.index(self._current)
        options.border_title = f"Mode, now {self._current}"
        options.border_subtitle = "enter applies, esc cancels"
        yield options

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(MODES[event.option_index])
