"""Which of a repository's files serving needs, and which of those a folder lacks."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from spectre_runtime.deploy.models import hub
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.saved_costs.store import cache_folder, write_json

_SMALL = (".json", "merges.txt", "vocab.txt", ".model", ".jinja", ".tiktoken", ".py")
_TRAINING_RECORDS = ("_results.json", "trainer_state.json")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


def small_files(names: Iterable[str]) -> list[str]:
    return [n for n in names if n.endswith(_SMALL) and not n.endswith(_TRAINING_RECORDS)]


def essential_files(names: Collection[str], config: Mapping[str, object]) -> list[str]:
    """The small files without which answers may differ. A read-only cache may lack the others."""
    endings = [
        "_config.json",
        "chat_template.jinja",
        "chat_template.json",
        "safetensors.index.json",
    ]
    if "tokenizer.json" in names:
        endings.append("tokenizer.json")
    else:
        endings += [*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"]
    if "auto_map" in config:
        endings.append(".py")
    return [name for name in names if name.endswith(tuple(endings))]


def weight_files(names: Collection[str]) -> list[str]:
    """One copy of the weights: some repositories hold them in two or three formats."""
    tensors = [name for name in names if name.endswith(".safetensors")]
    pickles = [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
    return [name for name in tensors if not name.startswith("consolidated")] or tensors or pickles


def missing_weights(names: Collection[str], indexed: Iterable[str]) -> list[str]:
    """By the index, or else by the count in a shard's name."""
    present, needed = weight_files(names), set(indexed)
    for shard in () if needed else filter(None, map(_SHARD.fullmatch, present)):
        start, number, end, count = shard.groups()
        needed |= {f"{start}{n:0{len(number)}}{end}" for n in range(1, int(count) + 1)}
    return sorted(needed - {*present}) if present or needed else ["model.safetensors"]


def missing_small_files(names: Collection[str], config: Mapping[str, object]) -> list[str]:
    """As far as that shows without a listing."""
    missing = [] if any(name.endswith(_VOCABULARIES) for name in names) else ["tokenizer.json"]
    if not {"tokenizer_config.json", "tekken.json"} & {*names}:
        missing.append("tokenizer_config.json")
    if "vision_config" in config and not any(n.endswith("processor_config.json") for n in names):
        missing.append("preprocessor_config.json")
    return missing


def listing(repo: str, snapshot: Path) -> list[str]:
    """The files of the snapshot's commit, asked for once. Empty if the hub cannot be asked."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_listing_path(snapshot).read_bytes(), type=list[str])
    return _ask_hub(repo, snapshot)


def save_listing(snapshot: Path, names: Iterable[str]) -> None:
    with suppress(OSError):  # the next start then asks again
        _listing_path(snapshot).parent.mkdir(parents=True, exist_ok=True)
        write_json(_listing_path(snapshot), list(names))


@lru_cache(maxsize=64)  # a plan opens a model several times, and a silent hub costs a timeout
def _ask_hub(repo: str, snapshot: Path) -> list[str]:
    try:
        names = list(hub.list_files(repo, snapshot.name)[1])
    except SpectreError:
        return []
    save_listing(snapshot, names)
    return names


def _listing_path(snapshot: Path) -> Path:
    """Not in the hub's cache, which may be read-only."""
    return cache_folder() / "listings" / f"{snapshot.name}.json"
