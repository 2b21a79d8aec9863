"""A clock, a link that can misbehave, and the drafters at its far end."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from random import Random

from benchmarks.simulation.language import MadeUpDrafter
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.drafter_end import DrafterEnd
from spectre_runtime.link.protocol.messages import (
    Device,
    DrafterLoad,
    Drafts,
    ExpressDrafts,
    Identity,
    ToTarget,
    Welcome,
)

TOKENIZER = "made up"
TARGET_DEVICE = Device("node", ("target",))

# Arrival, order of sending, the sender (a drafter's index or a target's connection), and the frame.
Queue = list[tuple[float, int, int, bytes]]


@dataclass(frozen=True)
class Faults:
    """The chance of each, for every frame. Delays reorder frames too."""

    drop: float = 0.0
    repeat: float = 0.0
    corrupt: float = 0.0
    delay: float = 0.0
    longest_delay: float = 0.5


class Drafter:
    def __init__(
        self,
        model: MadeUpDrafter,
        shared: bool = False,
        context: int = 1 << 16,
        express: bool = False,
    ) -> None:
        self._express = express
        self.model = model
        self.clock = 0.0
        self.inbox: Queue = []
        self.has_work = False
        self.frozen_until = 0.0
        self.withholds_drafts = False  # it still answers heartbeats and the breaker's probes
        self.false_seconds: float | None = None  # reported in place of every timing
        self.connection = 0  # the target's current one
        self.is_cut_off = False  # that connection swallows everything
        self._device = TARGET_DEVICE if shared else Device("node", ("drafter",))
        self._context = context
        self._starts = 0
        self.restart()

    def restart(self) -> None:
        self._starts += 1
        self.model.sequences.clear()
        identity = Identity(
            *(self._starts, "made up", "", self._device, self._context, 8192),
            express=self._express,
            kv_read=self.model.kv_read,
        )
        self.end = DrafterEnd(self.model, identity, TOKENIZER, DrafterLoad)

    def next_turn(self) -> float:
        awake = max(self.clock, self.frozen_until)
        if self.has_work:
            return awake
        return max(awake, self.inbox[0][0]) if self.inbox else inf

    def take_turn(self) -> list[bytes]:
        """Read what has arrived or, failing that, take a step. Returns the frames to send."""
        self.clock = self.next_turn()
        busy = self.model.busy
        if self.inbox and self.inbox[0][0] <= self.clock:
            while self.inbox and self.inbox[0][0] <= self.clock:
                *_, connection, frame = heappop(self.inbox)
                self.end.receive(b"%d" % connection, frame, self.clock)
            self.has_work = True
        else:
            self.has_work = bool(self.end.step(10, may_branch=True))
        self.clock += self.model.busy - busy
        self.end.collect_replies()
        messages = [message for to, message in self.end.outbox if to == b"%d" % self.connection]
        self.end.outbox.clear()
        if self.withholds_drafts:
            messages = [message for message in messages if not getattr(message, "drafts", None)]
        if self.false_seconds is not None:
            for message in messages:
                _falsify(message, self.false_seconds)
        return [] if self.is_cut_off else list(map(wire.encode, messages))


def _falsify(message: ToTarget, seconds: float) -> None:
    match message:
        case Welcome():
            message.load.longest_step = seconds
        case ExpressDrafts():
            message.seconds = seconds
        case Drafts():
            message.work.steps = [(sequences, seconds) for sequences, _ in message.work.steps]
            message.work.prefill_seconds = seconds


class Network:
    def __init__(self, drafters: Sequence[Drafter], latency: float, seed: int = 0) -> None:
        self.drafters = drafters
        self.clock = 0.0
        self.faults = Faults()
        self._latency = latency
        self._random = Random(seed)
        self._to_target: Queue = []
        self._sent = 0

    def now(self) -> float:
        return self.clock

    def send(self, drafter: int, frame: bytes) -> None:
        to = self.drafters[drafter]
        if not to.is_cut_off:
            self._carry(to.inbox, to.connection, frame, self.clock)

    def reconnect(self, drafter: int) -> None:
        self.drafters[drafter].connection += 1
        self.drafters[drafter].is_cut_off = False

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        wake = deadline = self.clock + timeout
        while self.drafters:
            wake = max(self.clock, min(deadline, self._to_target[0][0] if self._to_target else inf))
            index, drafter = min(enumerate(self.drafters), key=lambda d: d[1].next_turn())
            if drafter.next_turn() >= wake:
                break
            for frame in drafter.take_turn():
                self._carry(self._to_target, index, frame, drafter.clock)
        self.clock = wake
        arrived = []
        while self._to_target and self._to_target[0][0] <= wake:
            arrived.append(heappop(self._to_target)[2:])
        return arrived

    def _carry(self, queue: Queue, sender: int, frame: bytes, sent: float) -> None:
        faults, random = self.faults, self._random
        if random.random() < faults.drop:
            return
        for _ in range(1 + (random.random() < faults.repeat)):
            copy = bytearray(frame)
            if random.random() < faults.corrupt:
                copy[random.randrange(len(copy))] ^= random.randrange(1, 256)
            delay = random.uniform(0, faults.longest_delay) if random.random() < faults.delay else 0
            self._sent += 1
            heappush(queue, (sent + self._latency + delay, self._sent, sender, bytes(copy)))
