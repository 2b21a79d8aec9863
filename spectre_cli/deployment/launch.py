"""Starting a deployment from the command line: plan, download, supervise."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import msgspec
import typer

from spectre_cli.options.settings import Resolved, resolve_up
from spectre_cli.reports import plan as plan_view
from spectre_cli.reports.printing import print_json, say, stderr
from spectre_runtime.client import Client
from spectre_runtime.deploy.models.files import Report, fetch_weights
from spectre_runtime.deploy.placement.assumed import assumed_node
from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.deploy.planning.advice import capacity_advice
from spectre_runtime.deploy.planning.plan import Launch
from spectre_runtime.deploy.planning.planner import plan_drafter, plan_up
from spectre_runtime.deploy.planning.ports import next_free_port, planned_ports, reserve
from spectre_runtime.deploy.settings import DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.supervision.background import BackgroundSupervisor
from spectre_runtime.deploy.supervision.starts import announced
from spectre_runtime.deploy.supervision.supervisor import Supervisor
from spectre_runtime.errors import UsageError

PLANNING_ATTEMPTS = 4


def start(
    resolved: Resolved[UpSettings] | Resolved[DrafterSettings],
    *,
    detach: bool,
    dry_run: bool,
    as_json: bool,
    assume_gpus: str | None = None,
) -> None:
    settings = resolved.settings
    if assume_gpus is not None and not dry_run:
        raise UsageError("--assume-gpus only plans. Add --dry-run, or drop it to use this machine.")
    assumed = None
    if assume_gpus is not None and isinstance(settings, UpSettings):
        assumed = assumed_node(assume_gpus, settings)

    def plan() -> Launch:
        inspect = True if dry_run else None
        if isinstance(settings, DrafterSettings):
            return plan_drafter(settings, inspect=inspect)
        return plan_up(settings, assumed, inspect=inspect)

    if dry_run:
        with stderr.status("Checking the plan") if stderr.is_terminal else nullcontext():
            planned, advice = plan().plan, []
            if isinstance(settings, UpSettings):
                advice = capacity_advice(settings, assumed or this_node(), planned)
        shown = resolved.shown()
        if planned.max_gamma:  # placement chooses it when the user does not
            shown["max_gamma"]["value"] = planned.max_gamma
        if as_json:
            capacity = planned.front.placement.capacity
            print_json({"settings": shown, "plan": planned, "capacity": capacity, "advice": advice})
        else:
            plan_view.show_dry_run(planned, shown, advice)
        return
    report = _progress()
    _exit_on_sigterm(report)
    with announced(settings), _planned(plan) as launch:
        _prepare(launch, settings, report)
        _serve(launch, report, detach=detach, as_json=as_json)


def _serve(launch: Launch, report: Report, *, detach: bool, as_json: bool) -> None:
    def announce() -> None:
        report("Ready")
        with suppress(OSError, SystemExit):  # as in `_progress`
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

    def plan() -> Launch:
        if "port" in resolved.sources:
            return plan_up(settings)
        port = next_free_port(settings.host, settings.port, planned_ports())
        return plan_up(msgspec.structs.replace(settings, port=port))

    report = _progress()
    with _planned(plan) as launch:
        _prepare(launch, settings, report)
        with closing(BackgroundSupervisor(launch)) as background:
            background.await_ready(report)
            with closing(Client(launch.plan.front.url, settings.api_key)) as client:
                yield client


@contextmanager
def _planned(plan: Callable[[], Launch]) -> Iterator[Launch]:
    """A plan whose ports are reserved.

    If another start has taken one meanwhile, the next plan chooses another or names the flag.
    """
    with ExitStack() as stack:
        for attempts_left in reversed(range(PLANNING_ATTEMPTS)):
            launch = plan()
            urls = [worker.url for worker in launch.plan.workers]
            try:
                stack.enter_context(reserve(filter(None, [*urls, launch.plan.front.endpoint])))
                break
            except UsageError:
                if not attempts_left:
                    raise
        yield launch


def _exit_on_sigterm(report: Report) -> None:
    """At once, since a download's threads would hold up an exception."""

    def stop(*_: object) -> None:
        try:
            report("Stopped before it was ready")
        finally:
            os._exit(1)

    signal.signal(signal.SIGTERM, stop)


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
