"""SGLang's `--config FILE`: its flags as a YAML table."""

import json
from pathlib import Path
from typing import Any

import yaml

from spectre_cli.options.flags import setting_named
from spectre_cli.options.profile_files import settings_text
from spectre_cli.options.sglang_line import usual_flag
from spectre_runtime.deploy.settings import ServerSettings
from spectre_runtime.deploy.sglang_args.flags import Mention, SglangFlags, options
from spectre_runtime.deploy.sglang_args.refusals import refuse
from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import convert, declarations

_SAMPLE = "Write one `flag: value` a line, as in `tp-size: 2`."


def read_config(kind: type[ServerSettings], path: Path) -> tuple[dict[str, object], list[str]]:
    """The values of spectre's settings by their keys, and the words for SGLang."""
    own: dict[str, object] = {}
    words = []
    for key, text, value in _entries(path):
        flag = usual_flag(kind, f"--{key.strip().lstrip('-').lower()}")
        option, opposite = options().get(flag), flag.replace("--no-", "--")
        if declared := setting_named(kind, flag):
            own[declared.name] = text
        elif (declared := setting_named(kind, opposite)) and declared.takes(bool):
            own[declared.name] = not convert(text, bool, f"{path}: {key}")
        elif not option:
            words.append(flag)  # refused below, with all other mistakes
        elif option.nargs == 0:
            switch = flag if convert(text, bool, f"{path}: {key}") else f"--no{flag[1:]}"
            words += [switch] if switch in options() else []
        elif isinstance(text, list) and option.nargs in ("*", "+"):
            listed = zip(text, value, strict=True)
            words += [flag, *(_word(*each) for each in listed)] if text else []
        else:
            words += Mention(flag, (_word(text, value),)).words()
    own_flags = [declared.flag for declared in declarations(kind).values()]
    refuse([f"{path}: {mistake}" for mistake in SglangFlags(words, own_flags).mistakes])
    return own, words


def _word(text: object, value: object) -> str:
    return text if isinstance(text, str) else json.dumps(value, default=str)


def _entries(path: Path) -> list[tuple[str, Any, Any]]:
    """Each key that is set, with its value as written and as YAML reads it.

    Only a flag's type can tell what is meant: YAML reads `off` as false, and 0123 as 83.
    """
    if path.suffix.lower() == ".toml":
        raise UsageError(f"--config takes SGLang's YAML. Pass {path} with --profile.")
    text = settings_text(path, "SGLang's config")
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
            raise UsageError(f"{path} has a YAML alias, which is not read. Write its value out.")
        written, table = yaml.load(text, yaml.BaseLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text may quote a key
        where = f" at line {mark.line + 1}" if mark else ""
        raise UsageError(f"{path} is not valid YAML{where}. {_SAMPLE}") from None
    if not table or not isinstance(table, dict):
        raise UsageError(f"{path} sets no flags. {_SAMPLE}")
    entries = ((key, written[key], table.get(key, "")) for key in written)
    return [entry for entry in entries if entry[2] is not None]
