"""`spectre monitor`: the live dashboard."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from spectre_cli.deployment.connect import ApiKeyOption, UrlOption, connect_to_any
from spectre_cli.reports.printing import stdout
from spectre_runtime.errors import UsageError

FASTEST_REPLAY = 1000


def monitor(
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    window: Annotated[
        Literal["1m", "5m", "15m", "1h"], typer.Option(help="How much time the charts show.")
    ] = "1m",
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Let no key change the server.")
    ] = False,
    ascii_only: Annotated[bool, typer.Option("--ascii", help="Draw in ASCII alone.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Print one frame and exit.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON each second; one with --once.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save what is shown to a new file.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Play a recording, with no server.")
    ] = None,
    speed: Annotated[
        float | None, typer.Option(help=f"How many times faster to replay, up to {FASTEST_REPLAY}.")
    ] = None,
) -> None:
    """Watch whether speculation is helping, and why. On a drafter, watch whom it serves."""
    if replay and record:
        raise UsageError("--replay reads a recording and --record makes one. Use one of them.")
    if speed is not None and not replay:
        raise UsageError("--speed is the pace of a replay. Add --replay FILE, or leave it out.")
    if speed is not None and not 0 < speed <= FASTEST_REPLAY:
        raise UsageError(f"--speed cannot be {speed:g}. Use above 0 and up to {FASTEST_REPLAY}.")

    from spectre_cli.tui.launch import play, watch
    from spectre_cli.tui.view import WINDOWS, Controls

    ascii_only = ascii_only or not stdout.encoding.startswith("utf")
    controls = Controls(WINDOWS[window], ascii_only, read_only)
    if replay:
        play(replay, speed or 1.0, controls, once, as_json)
    else:
        watch(connect_to_any(url, api_key), record, controls, once, as_json)
