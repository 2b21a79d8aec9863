"""Profiles: TOML files of settings, built in or the user's own."""

import os
import tomllib
from importlib import resources
from pathlib import Path

from spectre_runtime.deploy.text_file import read_text_file
from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import suggestion

DEFAULT_PROFILE = "smollm2"
PROFILE_VERSION = 1
PROFILE_LIMIT_BYTES = 64 * 2**10


def built_in_profiles() -> dict[str, Path]:
    files = (Path(str(file)) for file in resources.files("spectre_cli.profiles").iterdir())
    return {file.stem: file for file in sorted(files) if file.suffix == ".toml"}


def find_profile(name: str) -> Path:
    built_in = built_in_profiles()
    path = Path(os.path.expanduser(name))
    if name.lower() in built_in and not os.path.isfile(path):
        return built_in[name.lower()]
    if os.path.exists(path):
        return path
    raise UsageError(
        f"There is no file or built-in profile {name!r}.{suggestion(name, built_in)} "
        "`spectre profiles` lists the built-in ones."
    )


def settings_text(path: Path, what: str = "a profile") -> str:
    text = read_text_file(path, what, PROFILE_LIMIT_BYTES)
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a page


def read_profile(path: Path) -> dict[str, object]:
    """Its keys in one spelling: `Max-Gamma` is `max_gamma`."""
    try:
        table = tomllib.loads(settings_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write one key = value a line, with text in quotes."
        ) from None
    if not table:
        raise UsageError(
            f"{path} sets nothing. `spectre profiles {DEFAULT_PROFILE}` shows a sample."
        )
    values: dict[str, object] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key in values:
            raise UsageError(f"{path} sets {key} twice, the second time as {written}. Keep one.")
        values[key] = value
    version = values.pop("version", PROFILE_VERSION)
    if str(version) != str(PROFILE_VERSION):
        raise UsageError(
            f"{path} has version {version!r}, and this spectre reads version {PROFILE_VERSION}. "
            "Upgrade spectre, or correct the file."
        )
    return values
