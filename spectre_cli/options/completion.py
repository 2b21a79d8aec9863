"""What the shell offers for a value. It runs at every Tab, so it asks nothing of the network."""

import glob
import inspect
import os
from collections.abc import Callable, Iterable
from typing import get_args

from typer.models import ParameterInfo

from spectre_cli.options.profile_files import built_in_profiles
from spectre_runtime.setting_types import declarations
from spectre_runtime.tuning import MODES, Tuning

SHORT_NAMES = (
    *(f"Qwen3-{size}" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B")),
    *("Qwen3-30B-A3B", "Qwen3-235B-A22B"),
    *(f"Qwen2.5-{size}B-Instruct" for size in (0.5, 1.5, 3, 7, 14, 32, 72)),
    *(f"DeepSeek-R1-Distill-Qwen-{size}B" for size in (1.5, 7, 14, 32)),
    *(f"Llama-{name}B-Instruct" for name in ("3.1-8", "3.1-70", "3.2-1", "3.2-3", "3.3-70")),
    *(f"SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
)

Completer = Callable[[str], list[str]]


def add_completion(command: Callable[..., None]) -> None:
    """A parameter's name says what it takes, in every command."""
    for name, parameter in inspect.signature(command).parameters.items():
        completer = _BY_NAME.get(f"{command.__name__}.{name}") or _BY_NAME.get(name)
        for info in get_args(parameter.annotation):
            if completer and isinstance(info, ParameterInfo):
                info.autocompletion = completer


def one_of(choices: Iterable[str]) -> Completer:
    return lambda incomplete: [choice for choice in choices if choice.startswith(incomplete)]


def _paths(start: str, ending: str) -> list[str]:
    found = sorted(glob.glob(f"{glob.escape(start)}*"))
    folders = [f"{path}/" for path in found if os.path.isdir(path)]
    return folders + [path for path in found if path.endswith(ending) and os.path.isfile(path)]


def _models(incomplete: str) -> list[str]:
    return one_of(SHORT_NAMES)(incomplete) + (_paths(incomplete, "/") if incomplete else [])


def _profiles(incomplete: str) -> list[str]:
    files = [path for path in _paths(incomplete, ".toml") if incomplete or path.endswith(".toml")]
    return one_of(built_in_profiles())(incomplete) + files


def _mode_list(incomplete: str) -> list[str]:
    earlier, comma, last = incomplete.rpartition(",")
    return [earlier + comma + mode for mode in one_of(MODES)(last)]


def _changes(incomplete: str) -> list[str]:
    declared = declarations(Tuning)
    words = {name: ["on", "off"] if d.takes(bool) else d.choices for name, d in declared.items()}
    offers = [f"{n}={word}" for n in Tuning.__struct_fields__ for word in words.get(n) or [""]]
    return one_of(offers)(incomplete)


_BY_NAME: dict[str, Completer] = {
    **dict.fromkeys(("target", "draft", "model"), _models),
    **dict.fromkeys(("profile", "up_profile", "profiles.name"), _profiles),
    "modes": _mode_list,
    "set_.changes": _changes,
}
