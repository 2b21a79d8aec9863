"""Many targets and drafters on one simulated clock.

A target's code blocks in its waits, so each has a thread. Only one runs at a time, always the one
that is earliest on the clock, which makes a run repeatable.
"""

import threading
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

from benchmarks.simulation.hardware import LINK_S, SMALL, small_drafter
from benchmarks.simulation.network import TOKENIZER, Queue
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.drafter_end import DrafterEnd
from spectre_runtime.link.protocol.messages import Device, DrafterLoad, Identity
from spectre_runtime.link.protocol.priority import Priority, has_time_for_branches
from spectre_runtime.telemetry.window import Window

NATIVE_CONTEXT = 2048
_NATIVE_EVERY = 10


class SharedDrafter:
    """It shares its time with a steady batch of native requests, as the engine's service does."""

    def __init__(self, address: str, instance: int, native_requests: int, clock: float) -> None:
        self.address = address
        self.native_requests = native_requests
        self.clock = clock
        self.inbox: Queue = []
        self._model = small_drafter()
        identity = Identity(instance, "made up", "", Device(address, ()), 1 << 16, 8192, (), True)
        self.end = DrafterEnd(self._model, identity, TOKENIZER, self._load)
        self._priority = Priority(_NATIVE_EVERY)
        self._draft_time = Window()
        self._has_work = False
        self._longest_step = 0.0

    def next_turn(self) -> float:
        if self._has_work or self.native_requests or self.end.outbox:
            return self.clock
        return max(self.clock, self.inbox[0][0]) if self.inbox else inf

    def take_turn(self) -> None:
        """Read a frame, or else take a draft step, or else a native one."""
        self.clock, busy = self.next_turn(), self._model.busy
        if self.inbox and self.inbox[0][0] <= self.clock:
            *_, target, frame = heappop(self.inbox)
            self._priority.drafted(self.end.receive(b"%d" % target, frame, self.clock))
            self._has_work = True
        elif self._has_work and (allowed := self._priority.draft_steps_allowed()):
            share = self._draft_time.per_second(self.clock) if self.native_requests else 0.0
            steps = self.end.step(allowed, has_time_for_branches(self.native_requests, share))
            self._priority.drafted(steps)
            self._has_work = bool(steps)
        else:
            self.clock += self._native_step()
            self._priority.native_had_its_turn()
            return
        seconds = self._model.busy - busy
        self.clock += seconds
        self._draft_time.add(seconds, self.clock)
        self._longest_step = max(self._longest_step, seconds)
        self.end.collect_replies()

    def _native_step(self) -> float:
        requests = self.native_requests
        return SMALL.seconds(requests, requests, NATIVE_CONTEXT) if requests else 0.0

    def _load(self) -> DrafterLoad:
        return DrafterLoad(
            native_running=self.native_requests,
            draft_requests=sum(len(peer.streams) for peer in self.end.peers.values()),
            draft_time_share=min(1.0, self._draft_time.per_second(self.clock)),
            longest_step=max(self._longest_step, self._native_step()),
            native_step=self._native_step(),
        )


class Port:
    """One target's side of the network, and its own clock."""

    drafters = ()  # it begins with none

    def __init__(self, cluster: "Cluster", number: int) -> None:
        self.number = number
        self.clock = self.deadline = 0.0
        self.inbox: Queue = []
        self.turn = threading.Semaphore(0)
        self.keys: dict[str, int] = {}  # the pool's ids, by address
        self._addresses: dict[int, str] = {}
        self._cluster = cluster

    def next_turn(self) -> float:
        return max(self.clock, min(self.deadline, self.inbox[0][0] if self.inbox else inf))

    def now(self) -> float:
        return self.clock

    def open(self, drafter: int, address: str) -> None:
        self._addresses[drafter], self.keys[address] = address, drafter

    def drop(self, drafter: int) -> None:
        del self.keys[self._addresses.pop(drafter)]

    def reconnect(self, drafter: int) -> None:
        return

    def send(self, drafter: int, frame: bytes) -> None:
        if to := self._cluster.drafters.get(self._addresses[drafter]):
            self._cluster.carry(to, self.number, frame, self.clock)

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        self.deadline = self.clock + timeout
        self._cluster.await_turn(self)
        self.clock = self.next_turn()
        arrived = []
        while self.inbox and self.inbox[0][0] <= self.clock:
            arrived.append(heappop(self.inbox)[2:])
        return arrived


class Cluster:
    def __init__(self, targets: int) -> None:
        self.ports = [Port(self, number) for number in range(targets)]
        self.drafters: dict[str, SharedDrafter] = {}  # by address
        self._turns: dict[Port | SharedDrafter, float] = dict.fromkeys(self.ports, 0.0)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count(1)

    def at(self, time: float, event: Callable[[], None]) -> None:
        heappush(self._events, (time, next(self._numbers), event))

    def start_drafter(self, address: str, native_requests: int, time: float) -> None:
        drafter = SharedDrafter(address, next(self._numbers), native_requests, time)
        self.drafters[address], self._turns[drafter] = drafter, drafter.next_turn()

    def set_native_load(self, address: str, requests: int, time: float) -> None:
        drafter = self.drafters[address]
        drafter.native_requests, drafter.clock = requests, max(drafter.clock, time)
        self._turns[drafter] = drafter.next_turn()

    def drain(self, address: str, time: float) -> None:
        drafter = self.drafters[address]
        drafter.end.drain()
        drafter.clock = max(drafter.clock, time)
        self._turns[drafter] = drafter.next_turn()

    def carry(self, to: "Port | SharedDrafter", sender: int, frame: bytes, sent: float) -> None:
        heappush(to.inbox, (sent + LINK_S, next(self._numbers), sender, frame))
        if to in self._turns:
            self._turns[to] = to.next_turn()

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """One job for each port, until all have returned."""
        failures: list[BaseException] = []

        def work(port: Port, job: Callable[[], None]) -> None:
            port.turn.acquire()
            try:
                job()
            except BaseException as error:
                failures.append(error)
            del self._turns[port]
            if any(isinstance(actor, Port) for actor in self._turns):
                self._next_port().turn.release()

        pairs = zip(self.ports, jobs, strict=True)
        threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in pairs]
        for thread in threads:
            thread.start()
        self._next_port().turn.release()
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]

    def await_turn(self, port: Port) -> None:
        self._turns[port] = port.next_turn()
        if (following := self._next_port()) is not port:
            following.turn.release()
            port.turn.acquire()

    def _next_port(self) -> Port:
        """Lets the drafters work until a target is the earliest."""
        while True:
            actor = min(self._turns, key=self._turns.__getitem__)
            if self._events and self._events[0][0] <= self._turns[actor]:
                heappop(self._events)[2]()
            elif isinstance(actor, Port):
                return actor
            else:
                self._let_work(actor)

    def _let_work(self, drafter: SharedDrafter) -> None:
        drafter.take_turn()
        for target, message in drafter.end.outbox:
            port = self.ports[int(target)]
            if (key := port.keys.get(drafter.address)) is not None:
                self.carry(port, key, wire.encode(message), drafter.clock)
        drafter.end.outbox.clear()
        self._turns[drafter] = drafter.next_turn()
        if drafter.end.is_draining and not drafter.end.peers:
            del self._turns[drafter], self.drafters[drafter.address]
