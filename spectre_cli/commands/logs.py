"""`spectre logs`"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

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
from spectre_runtime.deploy.supervision.logs import SUPERVISOR, LogReader, follow, log_path
from spectre_runtime.deploy.supervision.runs import Run, all_runs, live_runs
from spectre_runtime.errors import SpectreError, UsageError

WORKER_HELP = "target, drafter, drafter-2 or supervisor. Default: all."


class _Logs(NamedTuple):
    paths: dict[str, Path]  # by name
    is_alive: Callable[[], bool]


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
    found = _of_borrowed_drafter(url) or _of_run(_running_or_last(url))
    names = list(found.paths)
    if chosen := (worker or named or "").lower():
        if chosen not in names:
            raise UsageError(f"There is no log {chosen!r}. Use one of: {', '.join(names)}.")
        names = [chosen]
    readers = {name: LogReader(found.paths[name]) for name in names}

    def show(name: str, line: str) -> None:
        say(line if chosen else f"{name:<10} | {line}")

    for name, reader in readers.items():
        for line in reader.tail(lines):
            show(name, line)
    if following:
        for name, line in follow(readers, found.is_alive):
            show(name, line)


def _of_run(run: Run) -> _Logs:
    names = [*(entry.name for entry in run.record.workers), SUPERVISOR]
    paths = {name: log_path(run.folder, name) for name in names}
    return _Logs(paths, lambda: run.supervisor() is not None)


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
    return _Logs({"drafter": errors}, lambda: psutil.pid_exists(pid))


def _running_or_last(url: str | None) -> Run:
    live, newest_first = live_runs(), all_runs()[::-1]
    if url:
        ended = None if find_run(live, url) else find_run(newest_first, url)
    else:
        ended = newest_first[0] if newest_first and not live else None
    if ended:
        say(f"This deployment has ended. Its logs are in {ended.folder}", "dim", to=stderr)
    return ended or choose_run(live, url)
