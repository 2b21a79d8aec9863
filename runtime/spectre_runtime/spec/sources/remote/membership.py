"""Keeps a target's pool of drafters in step with the addresses behind its endpoints."""

from collections.abc import Callable, Mapping
from typing import Protocol

import msgspec

from spectre_runtime.estimators.acceptance import Acceptance
from spectre_runtime.link.protocol.link_state import LinkState
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.sources.remote.policy import RemotePolicy
from spectre_runtime.telemetry.attachment import PairMeasurement

MAX_LINKS = 64  # drafters of one target
TOPICS = ("attach", "detach")  # of the console

Addresses = tuple[str, ...]


class Directory(Protocol):
    """Other threads change it."""

    current: Mapping[str, Addresses]  # by endpoint, and replaced whole

    def add(self, endpoint: str, addresses: Addresses) -> None: ...
    def remove(self, endpoint: str) -> None: ...


class Connections(Protocol):
    def open(self, drafter: int, address: str) -> None: ...
    def drop(self, drafter: int) -> None: ...


class Change(msgspec.Struct, frozen=True):
    """What the HTTP process asks of a scheduler."""

    endpoint: str
    addresses: Addresses = ()
    url: str | None = None  # that the drafter was attached by
    measured: PairMeasurement | None = None


class Membership:
    def __init__(
        self,
        policy: RemotePolicy,
        directory: Directory,
        connections: Connections,
        new_end: Callable[[int, str, Mapping[int, float]], TargetEnd],
    ) -> None:
        """`new_end` takes a drafter's id and address, and its steps' milliseconds if known."""
        self._policy = policy
        self._pool = policy.drafters
        self._directory = directory
        self._connections = connections
        self._new_end = new_end
        self._attached: dict[str, Change] = {}
        self._applied: Mapping[str, Addresses] | None = None

    def answer(self, topic: str, body: bytes) -> bytes:
        """For the console's thread. The change takes effect at the next `apply`."""
        change = msgspec.json.decode(body, type=Change)
        if topic == "attach":
            self._attached[change.endpoint] = change
            self._directory.add(change.endpoint, change.addresses)
        else:
            self._directory.remove(change.endpoint)
            self._attached.pop(change.endpoint, None)
        return b"{}"

    def apply(self) -> None:
        """Call between two rounds. Without a change it costs one comparison."""
        if (current := self._directory.current) is not self._applied:
            self._applied = current
            self._reconcile(current)

    def _reconcile(self, current: Mapping[str, Addresses]) -> None:
        pool, stats = self._pool, self._policy.stats
        wanted = _endpoints_by_address(current)
        drained = pool.empty_pools | {end.endpoint: end.is_draining for end in pool.ends}
        for key, end in pool.by_id.items():
            if end.address not in wanted:
                pool.leave(key)
                self._connections.drop(key)
                stats.event("link", f"{end.name} at {end.address} was removed")
        linked = {end.address: end for end in pool.ends}
        for address, endpoint in wanted.items():
            if address in linked:
                linked[address].endpoint = endpoint
            elif len(pool.ends) < MAX_LINKS:
                self._join(address, endpoint)
        if left_out := len(wanted) - len(pool.ends):
            stats.event("link", f"{left_out} drafters are unused: a target takes {MAX_LINKS}")
        pool.endpoints = list(current)
        pool.empty_pools = {
            name: drained.get(name, False) for name, members in current.items() if not members
        }

    def _join(self, address: str, endpoint: str) -> None:
        change = self._attached.get(endpoint, Change(endpoint))
        measured = change.measured if address in change.addresses else None
        key = self._pool.next_id
        end = self._new_end(key, address, measured.draft_ms if measured else {})
        end.endpoint, end.state = endpoint, LinkState.JOINING
        end.url = change.url if change.addresses == (address,) else None
        if measured:
            self._begin_from(measured, end)
        self._connections.open(key, address)
        self._pool.join(end)
        self._policy.stats.event("link", f"{end.name} at {address} was added")

    def _begin_from(self, measured: PairMeasurement, end: TargetEnd) -> None:
        """Until rounds have measured them, status and the planner use those taken at attachment."""
        stats, policy = self._policy.stats, self._policy
        if measured.link_ms is not None:
            end.latency.waited_beyond_work(measured.link_ms / 1e3, serial=True)
        if self._pool.ends:  # the other figures describe all drafters together
            return
        if measured.agreement is not None:
            policy.acceptance = Acceptance(measured.agreement)
        if measured.t_draft_ms is not None and measured.accept_length is not None:
            for average, value in (
                (stats.t_draft, measured.t_draft_ms / 1e3),
                (stats.t_target, policy.costs.at(1, 0)(measured.gamma)),
                (stats.accept_length, measured.accept_length),
            ):
                average.value = value
                average.restart()
            stats.measured_at = stats.wall_clock()


def _endpoints_by_address(current: Mapping[str, Addresses]) -> dict[str, str]:
    """An address that was also given by itself belongs to no pool."""
    pooled = {address: name for name, addresses in current.items() for address in addresses}
    return pooled | {address: address for address in pooled if address in current}
