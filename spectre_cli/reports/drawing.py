"""Tables and bar plots that read the same with or without colour."""

from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from spectre_cli.reports.figures import UNKNOWN, figure
from spectre_cli.reports.printing import plain_text, say, stdout

BAR_WIDTH = 36


def print_table(title: str, rows: Sequence[Mapping[str, str]], labels: int) -> None:
    """The first `labels` columns name a row. A column that is unknown throughout is left out."""
    if not rows:
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    headers = [header for header in rows[0] if any(row[header] != UNKNOWN for row in rows)]
    for header in headers:
        is_label = header in list(rows[0])[:labels]
        table.add_column(Text(header), justify="left" if is_label else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(plain_text(row[header])) for header in headers))
    _print(title, table)


def print_bars(
    title: str, bars: Sequence[tuple[str, str, float | None]], form: str = ".2f"
) -> None:
    """Bars as (group, label, value), all on one scale from zero."""
    known = [(group, label, value) for group, label, value in bars if value is not None]
    if len(known) < 2:
        return
    longest = max(value for _, _, value in known) or 1
    plot, previous = Table.grid(padding=(0, 2)), None
    for justify in ("left", "left", "right", "left"):
        plot.add_column(justify=justify, no_wrap=True)
    for group, label, value in known:
        words = (group if group != previous else "", label, figure(value, form))
        bar = ("#" if stdout.options.ascii_only else "█") * round(BAR_WIDTH * value / longest)
        plot.add_row(*(Text(plain_text(each)) for each in words), Text(bar, "cyan"))
        previous = group
    _print(title, plot)


def _print(title: str, table: Table) -> None:
    say(f"\n{title}", "bold")
    # A narrow terminal wraps whole lines, which is better than digits cut from a number.
    table.width = stdout.measure(table, options=stdout.options.update_width(1000)).maximum
    stdout.print(table, crop=False)
