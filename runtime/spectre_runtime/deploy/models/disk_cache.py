"""Answers that are slow to get and never change, kept as JSON files."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from spectre_runtime.telemetry.saved_costs.store import write_json

Value = TypeVar("Value")


def cached(path: Path, shape: type[Value], compute: Callable[[], Value]) -> Value:
    """A file that is damaged, or cannot be written, only costs another `compute`."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=shape)
    value = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, value)
    return value
