"""The targets and drafters on this machine, and those elsewhere that they are linked to.

It asks this user's own processes through their local sockets, so it needs no key and no network.
"""

import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from spectre_runtime.consoles import read_local_status
from spectre_runtime.deploy.fleet.local_drafters import MOST_AT_ONCE, reporting_drafters
from spectre_runtime.deploy.supervision.runs import Run, live_runs
from spectre_runtime.deploy.supervision.starts import pending_starts
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget
from spectre_runtime.telemetry.record import Role, WorkerRecord
from spectre_runtime.telemetry.snapshot import Drafter


class Member(msgspec.Struct, kw_only=True):
    """Scripts depend on these names."""

    role: Role
    model: str | None
    url: str | None
    # On this machine its status's, or `silent`. Elsewhere `connected` or `disconnected`.
    state: str
    local: bool = True
    pid: int | None = None
    link: str | None = None  # a drafter's
    borrowed: bool = False
    replicas: int | None = None  # a target's
    linked_to: list[str] = []  # the URLs of its drafters or targets, or else their addresses

    @property
    def name(self) -> str:
        return self.url or self.link or "unknown"


class _Target(NamedTuple):
    member: Member
    drafters: Sequence[Drafter]


class _Drafter(NamedTuple):
    member: Member
    targets: Sequence[ServedTarget]


def list_fleet() -> list[Member]:
    """Targets first, and on each side those of this machine first."""
    runs = list({run.front.url: run for run in (*pending_starts(), *live_runs())}.values())
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        reporting = pool.submit(reporting_drafters)
        targets = list(pool.map(_target, (run for run in runs if run.front.role == "target")))
    drafters = list(_drafters(runs, reporting.result()))
    members = [member for member, _ in (*targets, *drafters)]
    for target in targets:
        for drafter in target.drafters:
            listed = _listed(members, _seen_by_target(drafter))
            if drafter.connected and listed.state == "silent":  # too old to have a status
                listed.state = "ready"
            _link(target.member, listed, drafter.connected)
    for server in drafters:
        for served in server.targets:
            _link(_listed(members, _seen_by_drafter(served)), server.member, served.connected)
    return sorted(members, key=lambda member: (member.role != "target", not member.local))


def _target(run: Run) -> _Target:
    phase = run.record.phase
    status = None if phase == "starting" else read_local_status(run.folder)
    state = status.state if status else "silent"
    member = _supervised(run.front, state if phase == "ready" else phase)
    member.replicas = len(status.replicas) or 1 if status else None
    if status is None:
        return _Target(member, [])
    urls = {worker.endpoint: worker.url for worker in run.record.workers}
    for drafter in status.drafters:
        drafter.url = urls.get(drafter.endpoint, drafter.url)  # known before it has connected
    return _Target(member, status.drafters)


def _drafters(runs: Sequence[Run], reporting: Sequence[DrafterSnapshot]) -> Iterator[_Drafter]:
    by_pid = {status.pid: status for status in reporting}
    for run in runs:
        for worker in (worker for worker in run.record.workers if worker.role == "drafter"):
            if worker.process and (status := by_pid.get(worker.process.pid)):
                yield _Drafter(_supervised(worker, status.state), status.targets)
            else:
                yield _Drafter(_supervised(worker, _unreported_state(run, worker)), [])
    for status in (status for status in reporting if status.borrowed):
        member = Member(role="drafter", model=status.model, url=status.url, state=status.state)
        member.pid, member.link, member.borrowed = status.pid, status.link, True
        yield _Drafter(member, status.targets)


def _unreported_state(run: Run, worker: WorkerRecord) -> str:
    """It is loading or frozen, or too old to have a status."""
    if run.record.phase != "ready" or worker is run.front:
        return run.record.phase
    return "silent" if worker.process else "starting"


def _supervised(worker: WorkerRecord, state: str) -> Member:
    member = Member(role=worker.role, model=worker.model, url=worker.url, state=state)
    member.pid, member.link = worker.process.pid if worker.process else None, worker.endpoint
    return member


def _seen_by_target(drafter: Drafter) -> Member:
    return Member(
        role="drafter",
        model=drafter.model,
        url=drafter.url,
        state="connected" if drafter.connected else "disconnected",
        local=False,
        link=drafter.endpoint,
    )


def _seen_by_drafter(target: ServedTarget) -> Member:
    return Member(
        role="target",
        model=target.model,
        url=target.url_from(socket.gethostname()),
        state="connected" if target.connected else "disconnected",
        local=False,
    )


def _listed(members: list[Member], seen: Member) -> Member:
    """The member that is this one, which is added if there is none."""
    for member in members:
        is_same = member.url == seen.url if seen.url else seen.link and member.link == seen.link
        if member.role == seen.role and is_same:
            return member
    members.append(seen)
    return seen


def _link(target: Member, drafter: Member, is_connected: bool) -> None:
    for one, other in ((target, drafter), (drafter, target)) if is_connected else ():
        if other.name not in one.linked_to:
            one.linked_to.append(other.name)
