"""A model's files. All that planning needs is known before its weights are downloaded."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from spectre_runtime.deploy.models import hub
from spectre_runtime.deploy.models.architecture import Architecture, read_architecture
from spectre_runtime.deploy.models.names import folder_has_no_revision, hub_id, split_revision
from spectre_runtime.deploy.text_file import read_text_file
from spectre_runtime.deploy.units import gib
from spectre_runtime.errors import SpectreError, UsageError

JSON_LIMIT_BYTES = 256 * 2**20

_CONFIGS = ("config.json", "hf_quant_config.json")  # ModelOpt keeps its quantisation apart
# Endings of the files that are fetched ahead of the weights. Without those of the first kind
# answers may differ. A cache may lack the others, since it may be read-only.
_SETTINGS = ("_config.json", "chat_template.jinja", "chat_template.json", "safetensors.index.json")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")
_TOKENIZER_PARTS = (*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json")
_SMALL = (*_TOKENIZER_PARTS, ".json", ".jinja", ".py")
_TRAINING_RECORDS = ("_results.json", "trainer_state.json")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")

Report = Callable[[str], None]


@dataclass(frozen=True)
class Model:
    name: str  # its hub id, or its folder as given
    folder: Path
    architecture: Architecture
    stored_bytes: int | None  # of its weight files
    to_download: dict[str, int] = field(default_factory=dict)
    commit: str | None = None  # of a model from the hub, whose `folder` is that commit's snapshot


def open_model(name: str, needs_tokenizer: bool = True) -> Model:
    """Find a model by folder, hub id or short name, and fetch all but its weights."""
    name = name.strip()
    if folder := _local_folder(name):
        return _from_folder(name, folder)
    name, revision = split_revision(name)
    if revision and _local_folder(name):
        raise folder_has_no_revision(name, f"@{revision}")
    repo = hub_id(name)
    if not (cached := hub.cached_snapshot(repo, revision)):
        return _from_hub(repo, revision)
    if not (lacking := _missing_files(*cached, needs_tokenizer)):
        return _from_folder(*cached, commit=cached[1].name)
    try:
        return _from_hub(repo, revision)
    except SpectreError as error:
        raise type(error)(f"The cached copy of {repo} lacks {_some(lacking)}. {error}") from None


def fetch_weights(model: Model, report: Report) -> None:
    missing = {f: size for f, size in model.to_download.items() if not (model.folder / f).exists()}
    if missing:
        with hub.downloads_in(model.folder.parents[2]):  # CACHE/models--ID/snapshots/COMMIT
            hub.check_room(model.name, model.folder, sum(missing.values()))
            report(f"Downloading {model.name} ({gib(sum(missing.values()))})")
            for file in missing:
                hub.download(model.name, file, model.commit)
    if absent := _missing_weights(model.folder):
        raise UsageError(
            f"Weights are missing from {model.folder}: {_some(absent)}. "
            "It needs every *.safetensors or pytorch_model*.bin file of the model."
        )


def tensor_names(model: Model) -> list[str]:
    """By the index or the safetensors' headers. Empty if neither can be had."""
    if indexed := _weight_index(model.folder).get("weight_map"):
        return list(indexed)
    files = {*_weight_files(_names(model.folder)), *model.to_download}
    names: list[str] = []
    for file in (file for file in files if file.endswith(".safetensors")):
        with suppress(SpectreError, SafetensorError, OSError):
            if (path := model.folder / file).exists():
                names += safe_open(path, "numpy").keys()
            else:
                names += hub.tensor_names(model.name, file, model.commit)
    return names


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
    if _missing_weights(folder):
        stored = _weight_index(folder).get("metadata", {}).get("total_size")
    else:
        stored = sum((folder / file).stat().st_size for file in _weight_files(_names(folder)))
    return Model(name, folder, _architecture(name, folder), stored, commit=commit)


def _from_hub(repo: str, revision: str | None) -> Model:
    repo, files = hub.list_files(repo, revision)
    if "config.json" not in files:
        raise UsageError(f"{repo} has no config.json. Use a model in the transformers format.")
    folder = hub.download(repo, "config.json", revision).parent
    commit = folder.name  # a branch may move before the weights are fetched
    for file in files:
        if file.endswith(_SMALL) and not file.endswith(_TRAINING_RECORDS):
            hub.download(repo, file, commit)
    hub.keep_listing(commit, lambda: list(files))
    sizes = {f: files[f] or hub.file_size(repo, f, commit) for f in _weight_files(files)}
    missing = {file: size for file, size in sizes.items() if not (folder / file).exists()}
    stored = sum(sizes.values()) or None
    return Model(repo, folder, _architecture(repo, folder), stored, missing, commit)


def _architecture(name: str, folder: Path) -> Architecture:
    files = {file: read_json(folder / file) for file in _CONFIGS if (folder / file).is_file()}
    return read_architecture(name, files)


def _missing_files(repo: str, snapshot: Path, needs_tokenizer: bool) -> list[str]:
    """Only the hub's listing shows that a chat template, say, was never fetched."""
    present, config = _names(snapshot), read_json(snapshot / "config.json")
    if listed := hub.listing(repo, snapshot.name):
        tokenizer = ("tokenizer.json",) if "tokenizer.json" in listed else _TOKENIZER_PARTS
        endings = (*_SETTINGS, *tokenizer, *[".py"] * ("auto_map" in config))
        needed = {*_weight_files(listed), *(name for name in listed if name.endswith(endings))}
        return sorted(needed - {*present})
    # What every such model has, each with the endings of the files that would do.
    usual = {
        "tokenizer.json": _VOCABULARIES,
        "tokenizer_config.json": ("tokenizer_config.json", "tekken.json"),
    }
    if "vision_config" in config:
        usual["preprocessor_config.json"] = ("processor_config.json",)
    small = [file for file, ends in usual.items() if not any(n.endswith(ends) for n in present)]
    return _missing_weights(snapshot) + (small if needs_tokenizer else [])


def _missing_weights(folder: Path) -> list[str]:
    """By the index, or else by the count in a shard's name."""
    present = _weight_files(_names(folder))
    needed = set(_weight_index(folder).get("weight_map", {}).values())
    for shard in () if needed else filter(None, map(_SHARD.fullmatch, present)):
        start, number, end, count = shard.groups()
        needed |= {f"{start}{n:0{len(number)}}{end}" for n in range(1, int(count) + 1)}
    return sorted(needed - {*present}) if present or needed else ["model.safetensors"]


def _weight_files(names: Collection[str]) -> list[str]:
    """One copy of the weights: some repositories hold them in two or three formats."""
    tensors = [name for name in names if name.endswith(".safetensors")]
    pickles = [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
    return [name for name in tensors if not name.startswith("consolidated")] or tensors or pickles


def _weight_index(folder: Path) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    return read_json(index) if index.is_file() else {}


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
