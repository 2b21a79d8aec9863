"""Settings, resolved once: flags win over the environment, which wins over the profile."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from spectre_cli.options.flags import OTHER_SPELLINGS, PASSED_ON, SGLANG_MODEL
from spectre_cli.options.keys import KEY_FLAG, use_admin_key
from spectre_cli.options.profile_files import (
    DEFAULT_PROFILE,
    find_profile,
    read_profile,
    suggestion,
)
from spectre_cli.options.values import convert
from spectre_runtime.deploy.settings import LOOPBACK, DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.sglang_args.passed_on import take_own_flags
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import DEFAULT_MAX_GAMMA

SettingsT = TypeVar("SettingsT", bound=ServerSettings)

_LIST_KEYS = ("draft", "draft_endpoint")
_DRAFTER_KEYS = (*_LIST_KEYS, "no_draft")  # whoever names any drafter names them all
_SECRET_KEYS = ("api_key", "admin_api_key")
_PATH_KEYS = ("target", "draft", "model", "link_secret_file", "download_dir")


@dataclass(frozen=True)
class Resolved(Generic[SettingsT]):
    settings: SettingsT
    sources: dict[str, str]  # for each key that is not at its default

    def shown(self) -> dict[str, dict[str, object]]:
        values = msgspec.structs.asdict(self.settings)
        values |= {key: "<redacted>" for key in _SECRET_KEYS if values[key]}
        if isinstance(self.settings, UpSettings):
            values["max_gamma"] = self.settings.max_gamma or DEFAULT_MAX_GAMMA
        return {
            k: {"value": v, "source": self.sources.get(k, "default")} for k, v in values.items()
        }


@dataclass(frozen=True)
class _Given:
    value: object
    source: str
    where: str  # for an error


def resolve_up(flags: Mapping[str, object], profile: str | None = None) -> Resolved[UpSettings]:
    profile = profile or os.environ.get("SPECTRE_PROFILE")
    layers = [_from_environment(UpSettings), _from_flags(flags)]
    if profile:
        layers.insert(0, _from_profile(UpSettings, profile))
    if not any("target" in layer for layer in layers):
        if not any(layer.keys() & {"draft", "draft_port"} for layer in layers):
            layers.insert(0, {"draft_host": _Given(LOOPBACK, "default", "--draft-host")})
        layers.insert(0, _from_profile(UpSettings, DEFAULT_PROFILE))
    source = "--model-path" if flags.get(SGLANG_MODEL) else "default"
    layers.insert(0, {"draft": _Given("auto", source, "--draft")})
    return _finish(_merge(UpSettings, layers), "target_args", flags)


def resolve_drafter(flags: Mapping[str, object], profile: str | None) -> Resolved[DrafterSettings]:
    layers = [_from_environment(DrafterSettings), _from_flags(flags)]
    if profile:
        layers.insert(0, _from_profile(DrafterSettings, profile))
    if not any("model" in layer for layer in layers):
        raise UsageError("Name the drafter's model, as in `spectre drafter --model Qwen3-0.6B`.")
    return _finish(_merge(DrafterSettings, layers), "draft_args", flags)


def _merge(kind: type[SettingsT], layers: list[dict[str, _Given]]) -> Resolved[SettingsT]:
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for layer in layers:
        converted = {
            key: convert(given.value, types[key], given.where, secret=_is_secret(key, given.value))
            for key, given in layer.items()
        }
        if converted.get("no_draft") or any(key in layer for key in _LIST_KEYS):
            values = {key: value for key, value in values.items() if key not in _DRAFTER_KEYS}
        values |= converted
        sources |= {key: given.source for key, given in layer.items()}
    return Resolved(kind(**values), {key: sources[key] for key in values})


def _is_secret(key: str, value: object) -> bool:
    return key in _SECRET_KEYS or (key.endswith("_args") and bool(KEY_FLAG.search(str(value))))


def _finish(
    resolved: Resolved[SettingsT], arguments_key: str, flags: Mapping[str, Any]
) -> Resolved[SettingsT]:
    """SGLang's flags on the command line add to those that are passed on in quotes."""
    settings, sources = resolved.settings, dict(resolved.sources)
    if more := flags.get(PASSED_ON):
        arguments = (*getattr(settings, arguments_key), *more)
        settings = msgspec.structs.replace(settings, **{arguments_key: arguments})
        sources[arguments_key] = " and ".join({sources.get(arguments_key, "flag"): 0, "flag": 0})
    settings, origins = take_own_flags(settings)
    sources |= {key: sources[origin] for key, origin in origins.items()}
    use_admin_key(settings.admin_api_key)  # the warm-up changes the mode
    return Resolved(settings, sources)


def _from_flags(flags: Mapping[str, object]) -> dict[str, _Given]:
    layer = {}
    for key, value in flags.items():
        if isinstance(value, list | tuple):  # a flag that may repeat
            value = (" ".join(value) if key.endswith("_args") else list(value)) or None
        if value is not None and key not in (PASSED_ON, SGLANG_MODEL):
            layer[key] = _Given(value, "flag", f"--{key.replace('_', '-')}")
    return layer


def _from_environment(kind: type[ServerSettings]) -> dict[str, _Given]:
    layer = {}
    for key in kind.__struct_fields__:
        name = f"SPECTRE_{key.upper()}"
        text = os.environ.get(name, "")
        # Kubernetes sets SPECTRE_PORT=tcp://... for a service named spectre.
        if text.strip() and not (key.endswith("port") and re.match(r"(tcp|udp|sctp)://", text)):
            several = key in _LIST_KEYS
            value = [part.strip() for part in text.split(",")] if several else text
            layer[key] = _Given(value, name, name)
    return layer


def _from_profile(kind: type[ServerSettings], name: str) -> dict[str, _Given]:
    path = find_profile(name)
    layer = {}
    for written, value in read_profile(path).items():
        key = OTHER_SPELLINGS.get(written, written)
        if key == "description":
            continue
        if key not in kind.__struct_fields__:
            hint = suggestion(key, kind.__struct_fields__, cutoff=0)
            if isinstance(value, dict):
                hint = " A profile has no [sections]: put its keys at the top."
            raise UsageError(f"{path}: there is no key {written!r}.{hint}")
        if key in layer:
            raise UsageError(f"{path} sets {key} twice, under two spellings. Keep one.")
        value = _beside(path, value) if key in _PATH_KEYS else value
        layer[key] = _Given(value, f"profile {name}", f"{path}: {written}")
    return layer


def _beside(profile: Path, value: object) -> object:
    """A relative path in a profile starts at the profile's folder, if it exists there."""
    if isinstance(value, list):
        return [_beside(profile, entry) for entry in value]
    if isinstance(value, str) and value and os.path.exists(profile.parent / value):
        return str(profile.parent / value)
    return value
