"""Passed-on flags that spectre must act on itself: it reads the hub, and it hides the keys."""

import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from spectre_runtime.deploy.settings import ServerSettings, UpSettings
from spectre_runtime.errors import UsageError

SettingsT = TypeVar("SettingsT", bound=ServerSettings)

# Each flag with the shortest start that SGLang accepts for it.
_TAKEN = {"--admin-api-key": "--ad", "--revision": "--rev", "--download-dir": "--do"}


def take_own_flags(settings: SettingsT) -> tuple[SettingsT, dict[str, str]]:
    """Moves them into their settings. Also gives, for each of those, the setting it came from."""
    origins = {}
    is_pair = isinstance(settings, UpSettings)
    for source in ("target_args", "draft_args") if is_pair else ("draft_args",):
        kept, taken = _split(getattr(settings, source))
        settings = msgspec.structs.replace(settings, **{source: kept})
        for flag, value in taken.items():
            key = flag.removeprefix("--").replace("-", "_")
            if key == "revision" and is_pair and source == "draft_args":
                key = "draft_revision"
            if getattr(settings, key) not in (None, value):
                raise UsageError(
                    f"{flag} in --{source.replace('_', '-')} differs from the "
                    f"--{key.replace('_', '-')} that is set already. Give it once."
                )
            settings, origins[key] = msgspec.structs.replace(settings, **{key: value}), source
    return settings, origins


def _split(arguments: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    kept, taken = [], {}
    words = iter(arguments)
    for word in words:
        start, equals, value = word.partition("=")
        flags = (
            f for f, least in _TAKEN.items() if f.startswith(start) and start.startswith(least)
        )
        if not (flag := next(flags, None)):
            kept.append(word)
            continue
        taken[flag] = value = value if equals else next(words, "")
        if not value or (value.startswith("--") and not equals):
            raise UsageError(f"{flag} has no value. Write it as {flag} VALUE.")
        if flag == "--admin-api-key" and not re.fullmatch(r"[!-~]{1,512}", value):
            raise UsageError(f"{flag} cannot be that. Use 1 to 512 ASCII characters, no spaces.")
    return tuple(kept), taken
