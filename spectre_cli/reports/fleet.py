"""The fleet as a table, a line for each server."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from spectre_cli.reports.printing import plain_text, say
from spectre_runtime.deploy.fleet.survey import Member

_HEADINGS = ("ROLE", "MODEL", "URL", "STATE", "PID", "LINKED TO")
_SHOWN_LINKS = 3


def show_fleet(members: Sequence[Member]) -> None:
    if not members:
        say("No target or drafter of yours runs on this machine. Start one with `spectre up`.")
        return
    rows = [_HEADINGS, *(tuple(map(plain_text, _cells(member))) for member in members)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(set_cell_size, row, widths)).rstrip()
        say(line, "bold" if row is _HEADINGS else None)


def _cells(member: Member) -> tuple[str, ...]:
    role: str = member.role
    if member.borrowed:
        role += " (borrowed)"
    elif member.replicas and member.replicas > 1:
        role += f" ({member.replicas} replicas)"
    linked, more = member.linked_to[:_SHOWN_LINKS], len(member.linked_to) - _SHOWN_LINKS
    return (
        role,
        member.model or "?",
        member.url or member.link or "?",
        member.state,
        str(member.pid or "-"),
        ", ".join(linked) + (f" and {more} more" if more > 0 else "") or "-",
    )
