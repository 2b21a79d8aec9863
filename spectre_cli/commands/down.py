"""`spectre down`"""

from typing import Annotated

import typer

from spectre_cli.deployment.connect import JsonOption, UnusedKeyOption, UrlOption, choose_run
from spectre_cli.reports.printing import print_json, say, stderr
from spectre_runtime.deploy.supervision.runs import starts_and_live_runs
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import read_record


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
    from spectre_runtime.deploy.supervision.starts import await_announcements
    from spectre_runtime.deploy.supervision.stopping import stop

    for pid in await_announcements():
        say(f"Process {pid} is a start that has not said what it serves. It goes on.", to=stderr)
    found = starts_and_live_runs()
    # A start and the supervisor that it has begun are one deployment.
    runs = list({run.front.url: run for run in found}.values())
    if (runs or url) and not every:
        runs = [choose_run(runs, url)]
    runs.sort(key=lambda run: run.front.role != "target")  # drafters draft to the end
    failures = []
    for run in runs:
        say(f"Stopping {run.front.model} at {run.front.url}", to=stderr)
        for part in (part for part in reversed(found) if part.front.url == run.front.url):
            try:
                if not stop(part, timeout):
                    say(f"It was still running after {timeout} s, and was killed.", to=stderr)
            except SpectreError as error:
                failures.append(str(error))
    if failures:
        raise SpectreError("\n".join(failures))
    cut = sum(record.cut_requests for run in runs if (record := read_record(run.folder)))
    if as_json:
        print_json(
            {"stopped": [run.front.url for run in runs]} | ({"cut_requests": cut} if cut else {})
        )
    elif cut:
        say(f"Stopped. It cut {cut} request{'s' * (cut > 1)} that outlasted --drain-timeout.")
    else:
        say("Stopped." if runs else "No deployment runs on this machine.")
