"""A model's files. All that planning needs is known before its weights are downloaded."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from spectre_runtime.deploy.engine_process import ask_engine
from spectre_runtime.deploy.models import hub
from spectre_runtime.deploy.models.architecture import Architecture, read_architecture
from spectre_runtime.deploy.models.classes import check_class
from spectre_runtime.deploy.models.config import leaves_out_defaults
from spectre_runtime.deploy.models.names import folder_has_no_revision, hub_id, split_revision
from spectre_runtime.deploy.models.needed_files import (
    essential_files,
    listing,
    missing_small_files,
    missing_weights,
    save_listing,
    small_files,
    weight_files,
)
from spectre_runtime.deploy.text_file import read_text_file
from spectre_runtime.deploy.units import gib
from spectre_runtime.errors import SpectreError, UsageError

JSON_LIMIT_BYTES = 256 * 2**20
DEFAULTS_MODULE = "spectre_runtime.engine.queries.config_defaults"

Report = Callable[[str], None]


@dataclass(frozen=True)
class Model:
    name: str  # its hub id, or its folder as given
    folder: Path
    architecture: Architecture
    stored_bytes: int | None  # of its weight files
    to_download: dict[str, int] = field(default_factory=dict)
    commit: str | None = None  # of a model from the hub, whose `folder` is that commit's snapshot


def open_model(name: str) -> Model:
    """Find a model by folder, hub id or short name, and fetch all but its weights."""
    name = name.strip()
    if folder := _local_folder(name):
        return _from_folder(name, folder)
    name, revision = split_revision(name)
    if revision and _local_folder(name):
        raise folder_has_no_revision(name, f"@{revision}")
    repo = hub_id(name)
    cached = hub.cached_snapshot(repo, revision)
    lacking = _lacking(*cached) if cached else []
    if cached and not lacking:
        return _from_folder(*cached, commit=cached[1].name)
    try:
        return _from_hub(repo, revision)
    except SpectreError as error:
        if not lacking:
            raise
        raise type(error)(f"The cached copy of {repo} lacks {_some(lacking)}. {error}") from None


def _from_hub(repo: str, revision: str | None) -> Model:
    repo, files = hub.list_files(repo, revision)
    if "config.json" not in files:
        raise UsageError(f"{repo} has no config.json. Use a model in the transformers format.")
    folder = hub.download(repo, ["config.json"], revision)[0].parent
    commit = folder.name  # a branch may move before the weights are fetched
    hub.download(repo, small_files(files), commit)
    save_listing(folder, files)
    sizes = {f: files[f] or hub.file_size(repo, f, commit) for f in weight_files(files)}
    missing = {file: size for file, size in sizes.items() if not (folder / file).exists()}
    stored = sum(sizes.values()) or None
    return Model(repo, folder, _architecture(repo, folder), stored, missing, commit)


def _lacking(repo: str, folder: Path) -> list[str]:
    """Only the hub's listing shows that a chat template, say, was never fetched."""
    present, config = _names(folder), read_json(folder / "config.json")
    if listed := listing(repo, folder):
        return sorted({*essential_files(listed, config), *weight_files(listed)} - {*present})
    return [*_missing_weights(folder), *missing_small_files(present, config)]


def _missing_weights(folder: Path) -> list[str]:
    return missing_weights(_names(folder), _weight_index(folder).get("weight_map", {}).values())


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def fetch_weights(model: Model, report: Report) -> None:
    missing = {f: size for f, size in model.to_download.items() if not (model.folder / f).exists()}
    if missing:
        with hub.downloads_in(model.folder.parents[2]):  # CACHE/models--ID/snapshots/COMMIT
            hub.check_room(model.name, model.folder, sum(missing.values()))
            report(f"Downloading {model.name} ({gib(sum(missing.values()))})")
            hub.download(model.name, missing, model.commit)
    if absent := _missing_weights(model.folder):
        raise UsageError(
            f"Weights are missing from {model.folder}: {_some(absent)}. "
            "It needs every *.safetensors or pytorch_model*.bin file of the model."
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text_file(path, "a model's file", JSON_LIMIT_BYTES))
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a JSON object. Download or copy the model again.")
    return content


def _local_folder(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        if not name or not path.exists():
            return None
    except (OSError, RuntimeError):  # too long for a path, or an unknown ~user
        return None
    if not (path / "config.json").is_file():
        raise UsageError(f"{name} holds no config.json. Give the folder of a transformers model.")
    return path.resolve()


def _from_folder(name: str, folder: Path, commit: str | None = None) -> Model:
    if not _missing_weights(folder):
        stored = sum((folder / file).stat().st_size for file in weight_files(_names(folder)))
    else:
        stored = _weight_index(folder).get("metadata", {}).get("total_size")
    return Model(name, folder, _architecture(name, folder), stored, commit=commit)


def _architecture(name: str, folder: Path) -> Architecture:
    config = read_json(folder / "config.json")
    check_class(name, config)
    if leaves_out_defaults(config):
        filled = _text_config_with_defaults(json.dumps(config))
        config["text_config"] = {key: value for key, value in filled.items() if value is not None}
    return read_architecture(name, config)


@lru_cache(maxsize=8)
def _text_config_with_defaults(config: str) -> dict[str, Any]:
    return ask_engine(DEFAULTS_MODULE, json.loads(config), dict[str, Any])


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def _weight_index(folder: Path) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    return read_json(index) if index.is_file() else {}
