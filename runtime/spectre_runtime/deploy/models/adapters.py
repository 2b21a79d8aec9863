"""A LoRA adapter's shape, read from its adapter_config.json."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spectre_runtime.deploy.models import hub
from spectre_runtime.deploy.models.files import read_json
from spectre_runtime.deploy.models.names import is_full_hub_id
from spectre_runtime.errors import UsageError

CONFIG_FILE = "adapter_config.json"


class Adapter(NamedTuple):
    path: str
    rank: int
    modules: frozenset[str]  # such as q_proj, or `all`


def read_adapter(entry: str) -> Adapter:
    """Of one value of SGLang's --lora-paths: PATH, NAME=PATH or a JSON object."""
    path = _path(entry)
    config = read_json(_config_file(path))
    rank, modules = config.get("r"), config.get("target_modules")
    if not (isinstance(rank, int) and rank > 0 and isinstance(modules, str | list) and modules):
        raise UsageError(
            f"The {CONFIG_FILE} of {path} has no `r` or no `target_modules`. "
            "Use a LoRA adapter in PEFT's format."
        )
    if config.get("use_dora"):
        raise UsageError(f"{path} is a DoRA adapter, which SGLang does not serve. Merge it.")
    # One string is a pattern, or `all-linear`.
    names = ["all"] if isinstance(modules, str) else [str(m).rpartition(".")[2] for m in modules]
    return Adapter(path, rank, frozenset(names))


def _path(entry: str) -> str:
    if not entry.lstrip().startswith("{"):
        return entry.split("=", 1)[-1]
    with suppress(ValueError, KeyError, RecursionError):
        return str(json.loads(entry)["lora_path"])
    raise UsageError(
        f"--lora-paths cannot be {entry!r:.80}. Give NAME=PATH, or a JSON object with "
        "lora_name and lora_path."
    )


def _config_file(path: str) -> Path:
    if os.path.isfile(os.path.join(path, CONFIG_FILE)):
        return Path(path, CONFIG_FILE)
    if os.path.exists(path) or not is_full_hub_id(path):
        raise UsageError(
            f"--lora-paths names {path!r:.200}, which holds no {CONFIG_FILE}. "
            "Give an adapter's folder, or its hub id."
        )
    return _downloaded(path)


@lru_cache(maxsize=256)  # placement asks once for each plan that it tries
def _downloaded(repo: str) -> Path:
    return hub.download(repo, CONFIG_FILE)
