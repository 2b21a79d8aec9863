"""`spectre logs`"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import psutil
import typer

from spectre_cli.deployment.connect import (
    UnusedKeyOption,
    UrlOption,
    choose_run,
    find_run,
    same_server,
)
from spectre_cli.reports.printing import say, stderr
from spectre_runtime.deploy.fleet.local_drafters import borrowed_drafters
from spectre_runtime.deploy.supervision.logs import SUPERVISOR, LogReader, log_path
from spectre_runtime.deploy.supervision.runs import all_runs, live_runs
from spectre_runtime.errors import SpectreError, UsageError

WORKER_HELP = "target, drafter, drafter-2 or supervisor. Default: all."


_Logs = tuple[dict[str, Path], Callable[[], object]]  # files by name, and whether they still grow


def logs(
    worker: Annotated[str | None, typer.Argument(help=WORKER_HELP)] = None,
    named: Annotated[str | None, typer.Option("--worker", metavar="NAME", help=WORKER_HELP)] = None,
    following: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="From each log's end.")] = 40,
    url: UrlOption = None,
    api_key: UnusedKeyOption = None,
) -> None:
    """Print the logs of a deployment on this machine, or of the last one if none runs.

    \b
    spectre logs -f
    spectre logs drafter -n 200
    """
    paths, is_alive = _of_borrowed_drafter(url) or _of_run(url)
    chosen = (worker or named or "").lower()
    if chosen and chosen not in paths:
        raise UsageError(f"There is no log {chosen!r}. Use one of: {', '.join(paths)}.")
    readers = {name: LogReader(path) for name, path in paths.items() if chosen in ("", name)}

    def show(read: Callable[[LogReader], list[str]]) -> None:
        for name, reader in readers.items():
            for line in read(reader):
                say(line if chosen else f"{name:<10} | {line}")

    show(lambda reader: reader.tail(lines))
    while following:
        time.sleep(0.25)
        following = bool(is_alive())  # asked first, so that the last lines are still shown
        show(LogReader.new_lines)


def _of_run(url: str | None) -> _Logs:
    """The one that runs, or else the last one that did."""
    live, newest_first = live_runs(), all_runs()[::-1]
    if url:
        ended = None if find_run(live, url) else find_run(newest_first, url)
    else:
        ended = newest_first[0] if newest_first and not live else None
    if ended:
        say(f"This deployment has ended. Its logs are in {ended.folder}", "dim", to=stderr)
    run = ended or choose_run(live, url)
    names = [*(entry.name for entry in run.record.workers), SUPERVISOR]
    return {name: log_path(run.folder, name) for name in names}, run.supervisor


def _of_borrowed_drafter(url: str | None) -> _Logs | None:
    """SGLang's launcher keeps no log, but its standard error may be a file."""
    if not url and live_runs():
        return None
    found = borrowed_drafters(any_home=bool(url))
    drafters = [d for d in found if not url or same_server(d.url or "", url)]
    if len(drafters) != 1 or (pid := drafters[0].pid) is None:
        return None
    errors = Path(os.path.realpath(f"/proc/{pid}/fd/2"))
    if not errors.is_file():
        raise SpectreError(
            f"SGLang's own launcher started {drafters[0].url}, and its output goes to no file. "
            "Read it where that was started, as with `journalctl` or `kubectl logs`."
        )
    return {"drafter": errors}, lambda: psutil.pid_exists(pid)
