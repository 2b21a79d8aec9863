"""Options that the measuring commands share, checked before any work starts."""

import math
import os
import signal
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from spectre_runtime.errors import UsageError

MAX_LIST_LENGTH = 64

Number = TypeVar("Number", int, float)


def option(panel: str | None, metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel=panel, callback=_finite, **settings
    )


def _finite(value: Any) -> Any:
    """Typer's ranges let inf through."""
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter("give a finite number")
    return value


_DATASET = (
    "Prompts as JSON Lines, JSON, CSV, TSV, Parquet or plain lines, gzipped or not; "
    "or the set `mixed`, `edits` or `long`. Default: built-in ones."
)
DatasetOption = Annotated[Path | None, option(None, "FILE|NAME", _DATASET)]
PromptColumnOption = Annotated[
    str | None, option(None, "NAME", "The dataset's column of prompts. Default: found by name.")
]
OutputOption = Annotated[
    Path | None, option(None, "FILE", "Write the JSON result here, again after each measurement.")
]
ForceOption = Annotated[
    bool, option(None, "", "Measure a server that other clients use. It slows them.", "--force")
]


def split_list(flag: str, text: str) -> list[str]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not 1 <= len(items) <= MAX_LIST_LENGTH:
        raise UsageError(f"{flag} takes 1 to {MAX_LIST_LENGTH} values, separated by commas.")
    return items


def number_list(flag: str, text: str | None, low: Number, high: Number) -> list[Number]:
    """Whole numbers if `low` is one. Empty if the flag was not given."""
    numbers = []
    for item in [] if text is None else split_list(flag, text):
        try:
            number = type(low)(item)
        except ValueError:
            number = None
        if number is None or not low <= number <= high:
            kind = "whole numbers" if isinstance(low, int) else "numbers"
            raise UsageError(f"{flag} cannot be {item!r}. Use {kind} from {low:g} to {high:g}.")
        numbers.append(number)
    return numbers


def writable_output(
    output: Path | None, dataset: Path | None, trace: Path | None = None
) -> Path | None:
    if output is None:
        return None
    path = Path(os.path.realpath(output.expanduser()))
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"Cannot write {output}: its folder is missing or read-only.")
    if path.exists() and not path.is_file():
        raise UsageError(f"{output} is not a regular file. Give --output a file name.")
    for name, source in (("dataset", dataset), ("trace", trace)):
        if source is not None and path == Path(os.path.realpath(source)):
            raise UsageError(f"{output} is the {name}. Give --output another name.")
    return path


def stop_like_ctrl_c() -> None:
    """Let `kill` and a closed terminal restore the deployment's settings too."""
    # asyncio cancels its tasks cleanly on SIGINT alone, and only over Python's default handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda *_: signal.raise_signal(signal.SIGINT))
