"""`spectre set`"""

from contextlib import closing
from typing import Annotated

import msgspec
import typer

from spectre_cli.deployment.connect import ApiKeyOption, JsonOption, UrlOption, connect
from spectre_cli.reports.printing import print_json, say
from spectre_runtime.errors import UsageError
from spectre_runtime.tuning import GAMMA_LIMIT, Tuning

Changes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...",
        help=f"{', '.join(Tuning.__struct_fields__)}. None shows them all.",
    ),
]


def set_(
    changes: Changes = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change speculation from the next round on, with requests in flight.

    \b
    spectre set mode=off
    spectre set mode=hybrid gamma=3
    spectre set lookup=false
    spectre set head=false
    """
    wanted = dict(map(_parse, changes or ()))
    Tuning().changed(wanted, GAMMA_LIMIT)  # a typing error needs no server to be told
    with closing(connect(url, api_key)) as client:
        tuning = client.set(wanted) if wanted else client.tuning()
    if as_json:
        print_json(tuning)
        return
    for name, value in msgspec.structs.asdict(tuning).items():
        shown = ("on" if value else "off") if isinstance(value, bool) else value
        say(f"{name}={shown}", "bold" if name in wanted else None)


def _parse(change: str) -> tuple[str, str]:
    name, equals, value = change.partition("=")
    if not equals:
        raise UsageError(f"{change!r} is not NAME=VALUE. Write it as in `spectre set mode=off`.")
    return name.strip().lower().replace("-", "_"), value
