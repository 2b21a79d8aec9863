"""API keys on the command line: every command takes the admin key, and `ps` shows no key."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from spectre_runtime.client import ADMIN_KEY_VARIABLE
from spectre_runtime.errors import UsageError

# Also within --target-args, where SGLang accepts any unambiguous start of a flag.
KEY_FLAG = re.compile(r"(--(?:[\w-]*api[-_]k\w*|ap(?:i[-_]?)?|ad(?:m[\w-]*)?)[=\s]+)\S+")


def use_admin_key(key: str | None) -> None:
    """Every client in this process presents it from now on, as does a supervisor that it starts."""
    if not key:
        return
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The admin key holds characters that HTTP cannot carry. Check it.")
    os.environ[ADMIN_KEY_VARIABLE] = key


def with_admin_key(command: Callable[..., None]) -> Callable[..., None]:
    """Gives --admin-api-key to a command that takes --api-key."""
    signature = inspect.signature(command)
    if "api_key" not in signature.parameters or "admin_api_key" in signature.parameters:
        return command

    @functools.wraps(command)
    def run(admin_api_key: str | None = None, **options: Any) -> None:
        use_admin_key(admin_api_key)
        command(**options)

    option = typer.Option(
        "--admin-api-key",
        envvar=ADMIN_KEY_VARIABLE,
        metavar="KEY",
        help="The key that changes things, if the deployment has one.",
    )
    added = inspect.Parameter(
        "admin_api_key",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, option],
    )
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])  # type: ignore[attr-defined]
    return run


def hide_keys_from_process_list() -> None:
    line = " ".join(sys.argv)
    if KEY_FLAG.search(line):
        from setproctitle import setproctitle

        hidden = KEY_FLAG.sub(r"\1***", line)
        setproctitle(hidden)
        sys.argv[1:] = hidden.removeprefix(sys.argv[0]).split()
