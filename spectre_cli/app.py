"""The Typer app. Commands import what is heavy only when they run, so that help is quick."""

import sys

import typer

from spectre_runtime.errors import SpectreError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def main() -> None:
    try:
        app()
    except SpectreError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
