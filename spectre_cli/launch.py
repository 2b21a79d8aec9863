"""Starting a deployment from the command line: plan, download, supervise."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import msgspec
import typer
from setproctitle import setproctitle

from spectre_cli import plan_view
from spectre_cli.printing import print_json, say, stderr
from spectre_cli.settings import Resolved, resolve_up
from spectre_runtime.client import Client
from spectre_runtime.deploy.models.files import Report, fetch_weights
from spectre_runtime.deploy.placement.assumed import assumed_node
from spectre_runtime.deploy.plan import Launch
from spectre_runtime.deploy.planning import plan_drafter, plan_up
from spectre_runtime.deploy.ports import next_free_port, promised_ports
from spectre_runtime.deploy.settings import DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.supervision.background import BackgroundSupervisor
from spectre_runtime.deploy.supervision.supervisor import Supervisor
from spectre_runtime.errors import UsageError


def start(
    resolved: Resolved[UpSettings] | Resolved[DrafterSettings],
    *,
    detach: bool,
    dry_run: bool,
    as_json: bool,
    assume_gpus: str | None = None,
) -> None:
    settings = resolved.settings
    _hide_from_process_list(settings.api_key)
    report = _progress()
    if assume_gpus is not None and not dry_run:
        raise UsageError("--assume-gpus only plans. Add --dry-run, or drop it to use this machine.")
    if isinstance(settings, UpSettings):
        node = None if assume_gpus is None else assumed_node(assume_gpus, settings)
        launch = plan_up(settings, node)
    else:
        launch = plan_drafter(settings)
    if dry_run:
        if as_json:
            print_json({"settings": resolved.shown(), "plan": launch.plan})
        else:
            plan_view.show_dry_run(launch.plan, resolved.shown())
        return
    _prepare(launch, settings, report)

    def announce() -> None:
        report("Ready")
        plan_view.show_ready(launch, detached=detach, as_json=as_json)

    if detach:
        with closing(BackgroundSupervisor(launch)) as background:
            background.await_ready(report)
            announce()
            background.release()
    elif not Supervisor(launch.plan, launch.secrets, report).run(announce):
        report("Stopped before it was ready")
        raise typer.Exit(1)


@contextmanager
def temporary_deployment(
    flags: Mapping[str, object], profile: str | None = None
) -> Iterator[Client]:
    """Start what `spectre up` would with these flags, on a free port, and stop it afterwards."""
    resolved = resolve_up(flags, profile)
    settings = resolved.settings
    if "port" not in resolved.sources:
        port = next_free_port(settings.host, settings.port, promised_ports())
        settings = msgspec.structs.replace(settings, port=port)
    report = _progress()
    launch = plan_up(settings)
    _prepare(launch, settings, report)
    with closing(BackgroundSupervisor(launch)) as background:
        background.await_ready(report)
        with closing(Client(launch.plan.front.url, settings.api_key)) as client:
            yield client


def _prepare(launch: Launch, settings: ServerSettings, report: Report) -> None:
    plan_view.show_start(launch.plan, settings)
    if launch.toolchain:
        launch.toolchain.prepare()
    for model in launch.models:
        fetch_weights(model, report)


def _progress() -> Report:
    began = time.monotonic()

    def report(text: str) -> None:
        # Serving goes on when whoever was reading has gone. On a broken pipe, rich would exit.
        with suppress(OSError, SystemExit):
            say(f"[{time.monotonic() - began:4.0f} s] {text}", to=stderr)

    return report


def _hide_from_process_list(api_key: str | None) -> None:
    if api_key and any(api_key in word for word in sys.argv):
        setproctitle(" ".join(sys.argv).replace(api_key, "***"))
