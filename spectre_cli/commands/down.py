"""`spectre down`"""

from typing import Annotated

import typer

from spectre_cli.connect import JsonOption, UnusedKeyOption, UrlOption, choose_run
from spectre_cli.printing import print_json, say, stderr
from spectre_runtime.deploy.runs import live_runs


def down(
    url: UrlOption = None,
    every: Annotated[
        bool, typer.Option("--all", help="Stop all of yours on this machine.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Kill it if it has not stopped by then.")
    ] = 600,
    api_key: UnusedKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a deployment on this machine, after its requests in flight have finished."""
    from spectre_runtime.deploy.supervision.stopping import stop

    runs = live_runs()
    if (runs or url) and not every:
        runs = [choose_run(runs, url)]
    runs.sort(key=lambda run: run.front.role != "target")  # drafters draft to the end
    for run in runs:
        say(f"Stopping {run.front.model} at {run.front.url}", to=stderr)
        if not stop(run, timeout):
            say(f"It was still running after {timeout} s, and was killed.", to=stderr)
    if as_json:
        print_json({"stopped": [run.front.url for run in runs]})
    else:
        say("Stopped." if runs else "No deployment runs on this machine.")
