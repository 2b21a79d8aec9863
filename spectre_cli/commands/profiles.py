"""`spectre profiles`"""

from typing import Annotated

import typer

from spectre_cli.deployment.connect import JsonOption
from spectre_cli.options.profile_files import (
    built_in_profiles,
    find_profile,
    read_profile,
    settings_text,
)
from spectre_cli.reports.printing import print_json, say


def profiles(
    name: Annotated[str | None, typer.Argument(help="Show this one, as TOML.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the built-in profiles, or show one.

    \b
    spectre profiles
    spectre profiles qwen3-32b > mine.toml
    """
    if name:
        path = find_profile(name)
        if as_json:
            print_json(read_profile(path))
        else:
            say(settings_text(path).rstrip())
        return
    listed = {name: read_profile(path) for name, path in built_in_profiles().items()}
    if as_json:
        print_json(listed)
        return
    for name, values in listed.items():
        say(f"{name:<18} {values['target']} with {values.get('draft', 'lookup drafts')}", "bold")
        say(f"{'':<18} {values['description']}")
