"""Measurements kept between starts: one JSON file for each setup key."""

import logging
import os
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import msgspec

from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.saved_costs.measurements import Costs, SweepPoint
from spectre_runtime.telemetry.saved_costs.plausibility import fault_in_costs

STORE_VERSION = 1
MAX_FILE_BYTES = 4 * 2**20

logger = logging.getLogger(__name__)


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    setup_key: str
    saved: float  # Unix time
    costs: Costs
    sweep: list[SweepPoint] = []


class _Versioned(msgspec.Struct):
    version: int


def cache_folder() -> Path:
    home = os.environ.get("SPECTRE_HOME")
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home).expanduser() if home else Path(cache) / "spectre"


def store_path(setup_key: str) -> Path:
    return cache_folder() / "measurements" / f"{quote(setup_key, safe='')}.json"


def load(setup_key: str) -> Stored | None:
    """What was saved for this setup, or None if that is missing, damaged or of another version."""
    try:
        stored = msgspec.json.decode(_read(store_path(setup_key)), type=Stored)
    except (msgspec.DecodeError, RecursionError):
        return None
    current = stored.version == STORE_VERSION and stored.setup_key == setup_key
    return stored if current and not fault_in_costs(stored.costs) else None


def load_costs(setup_key: str) -> Costs | None:
    stored = load(setup_key)
    return stored.costs if stored else None


def save_costs(setup_key: str, costs: Costs) -> None:
    """Replace the costs and keep the sweep. A full or read-only disk must not stop a server."""
    stored = load(setup_key)
    try:
        save_profile(setup_key, costs, stored.sweep if stored else [])
    except SpectreError as error:
        logger.warning("%s", error)


def save_profile(setup_key: str, costs: Costs, sweep: list[SweepPoint]) -> Path:
    path = store_path(setup_key)
    if _is_newer(path):
        raise SpectreError(f"{path} is from a newer spectre and was kept. Upgrade, or delete it.")
    if fault := fault_in_costs(costs):
        raise SpectreError(f"The costs were not saved: {fault}. Start again with --remeasure.")
    stored = Stored(
        version=STORE_VERSION, setup_key=setup_key, saved=time.time(), costs=costs, sweep=sweep
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stored)
    except OSError as error:
        raise SpectreError(
            f"Cannot save measurements to {path} ({error.strerror}). "
            "Set SPECTRE_HOME to a folder that you can write."
        ) from None
    return path


def write_json(path: Path, value: object) -> None:
    """Replace the file in one step, so that neither a reader nor a crash finds half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder) / path.name
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        os.replace(partial, path)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError:
        return ""


def _is_newer(path: Path) -> bool:
    try:
        return msgspec.json.decode(_read(path), type=_Versioned).version > STORE_VERSION
    except (msgspec.DecodeError, RecursionError):
        return False
