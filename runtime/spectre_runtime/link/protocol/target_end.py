"""The target's end of the link to one drafter. Messages and a time go in, messages come out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, Protocol

from msgspec.structs import replace

from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.breaker import Breaker
from spectre_runtime.link.protocol.compression import without
from spectre_runtime.link.protocol.latency import DraftLatency
from spectre_runtime.link.protocol.link_state import LinkEvent, LinkState, next_state
from spectre_runtime.link.protocol.messages import (
    MAX_CHAIN,
    MAX_REQUESTS,
    Accepted,
    DrafterLoad,
    Drafts,
    ExpressDrafts,
    Hello,
    Identity,
    Order,
    Refusal,
    Release,
    Stage,
    StandBy,
    Sync,
    TargetIdentity,
    ToDrafter,
    Update,
    Welcome,
    Work,
    new_instance,
)
from spectre_runtime.link.protocol.peer import CATCH_UP
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.link.protocol.wait_budget import BOUND_S, LONGEST_HOLD_S

HEARTBEAT_S = 0.5
SILENT_HEARTBEATS = 5  # unanswered, after which a drafter counts as gone
RECONNECT_S = 5.0  # of such silence, after which the connection is replaced
_TOKENS_PER_SYNC = 1 << 20  # keeps a Sync within a frame

LinkFault = Literal["stale_replies", "missed_replies", "bad_frames", "resyncs", "refusals"]


class Observer(Protocol):
    def count(self, fault: LinkFault, times: int = 1) -> None: ...
    def worked(self, work: Work) -> None: ...
    def event(self, kind: str, text: str) -> None: ...


@dataclass
class _Exchange:
    """The current Sync, and how far its replies have come."""

    order: Order
    sent: float
    deadlines: dict[Stage, float]
    stage: Stage = Stage.WORKING
    missed: bool = False


@dataclass
class _Express:
    """What an express reply must fit, and the drafts once it has come."""

    order: StandBy
    asked: float = 0.0
    drafts: list[list[int]] | None = None


class TargetEnd:
    def __init__(
        self,
        name: str,
        tokenizer: str,
        vocabulary: int,
        breaker: Breaker,
        latency: DraftLatency,
        observer: Observer,
    ) -> None:
        self.name = name
        self.address = self.endpoint = name  # they differ for a member of a DNS pool
        self.url: str | None = None  # of its API, if it was attached by that
        self.target: TargetIdentity | None = None  # how it introduces itself
        self.state = LinkState.DOWN
        self.breaker = breaker
        self.latency = latency
        self.drafter: Identity | None = None
        self.load: DrafterLoad | None = None
        self.others_requests = 0  # that other targets had there, as of `load`
        self.timed_at = -inf  # when it last reported a step
        self.refusal: str | None = None
        self.requests: dict[int, RemoteRequest] = {}
        self.outbox: list[ToDrafter] = []
        self.turned_away: list[RemoteRequest] = []  # for the caller to collect
        self.wants_new_connection = False  # for the caller to act on
        self.overdue_since: float | None = None  # the start of a wait that it has left unanswered
        self.has_stalled = False  # its last overdue reply was more than merely late
        self._instance = new_instance()
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._observer = observer
        self._round = 0
        self._held = 0  # the most of our requests that the next Welcome may count
        self._exchange: _Exchange | None = None
        self._express: _Express | None = None
        self._released: list[int] = []
        self._next_heartbeat = 0.0
        self._unanswered_heartbeats = 0
        self._silent_since = 0.0  # the first of those heartbeats, or the last new connection

    @property
    def connected(self) -> bool:
        return self.drafter is not None and self._unanswered_heartbeats <= SILENT_HEARTBEATS

    @property
    def load_is_current(self) -> bool:
        return self._unanswered_heartbeats <= 2

    @property
    def usable(self) -> bool:
        return self.state is LinkState.UP and self.breaker.state == "closed"

    @property
    def is_draining(self) -> bool:
        return self.state in (LinkState.DRAINING, LinkState.PARTED)

    @property
    def is_out(self) -> bool:
        """Not usable, and neither stopping as announced nor still connecting."""
        return not (self.usable or self.is_draining or self.state is LinkState.JOINING)

    def has_room_for(self, requests: int) -> bool:
        return len(self.requests) + len(self._released) + requests <= MAX_REQUESTS

    @property
    def busy(self) -> bool:
        """It still has time to answer the last Sync, and a new one would make that reply stale."""
        return self.deadline_for(Stage.READY) is not None

    def deadline_for(self, stage: Stage) -> float | None:
        """Until when `stage` may be waited for. None if it has come, or will not."""
        exchange = self._exchange
        if exchange is None or exchange.missed or exchange.stage >= stage:
            return None
        return exchange.deadlines[stage]

    def waited_for(self, stage: Stage, since: float) -> None:
        if self._exchange and self._exchange.stage < stage and self.overdue_since is None:
            self.overdue_since, self.has_stalled = since, False

    def adopt(self, request: RemoteRequest) -> None:
        self.requests[request.id] = request

    def release(self, request: RemoteRequest) -> None:
        if self.requests.pop(request.id, None) and request.synced_len:
            self._released.append(request.id)
        request.forget_drafter()

    def part(self, now: float) -> None:
        """Let go of all its requests, and tell it so."""
        for request in list(self.requests.values()):
            self.release(request)
        self._released, self._exchange = [], None
        self._on(LinkEvent.PART)
        self._end_overdue(now)
        self._hello()

    @property
    def is_due_to_part(self) -> bool:
        """A draining drafter still answers the last Sync, so the round loses nothing."""
        return self.state is LinkState.DRAINING and not self.busy

    def sync(
        self,
        wanted: Iterable[tuple[RemoteRequest, int]],
        order: Order,
        now: float,
        within: float = LONGEST_HOLD_S,
    ) -> None:
        """Report what these requests committed, and how many drafts each may verify next.

        A slow drafter is asked for no more than it can do in a wait of `within` seconds.
        """
        assert self.drafter is not None and self.load is not None
        updates, room, backlog, unread = [], _TOKENS_PER_SYNC, 0, 0
        for request, verify in wanted:
            if len(request.tokens) - request.synced_len - request.num_hidden > room:
                continue
            update = _update(request, verify)
            updates.append(update)
            room -= len(update.tokens)
            if 0 < len(request.new_start) <= room:
                update.new_start, request.new_start = request.new_start, []
                room -= len(update.new_start)
            if not request.is_prefilled or len(update.tokens) > MAX_CHAIN:
                backlog = self.drafter.quick_prefill
                unread += len(update.tokens) + (0 if request.is_prefilled else update.base)
            elif len(update.tokens) > CATCH_UP:  # as after a few plain rounds
                backlog = min(backlog + len(update.tokens), self.drafter.quick_prefill)
                unread += len(update.tokens)
        if contexts := [update.base for update in updates if update.base]:
            self.latency.costs.context = sum(contexts) / len(contexts)
        depth = max((update.verify for update in updates), default=0)
        sequences = max(1, len(self.requests))
        seconds = self.latency.prefill_seconds(depth, sequences, within)
        quick = self.latency.most_prefill(self.drafter.quick_prefill, seconds)
        if quick < self.drafter.quick_prefill:
            order = replace(order, quick_prefill=quick, prefill_seconds=seconds)
        most = self.latency.most_steps(depth, sequences, min(unread, quick), within)
        if order.wait and most < depth:
            depth = most
            for update in updates:
                update.verify = min(update.verify, most)
        queue = self.load.longest_step
        done = self.latency.allowance(
            depth + order.ahead, sequences + order.branches, backlog, queue
        )
        ready = self.latency.allowance(depth, sequences, backlog, queue) if order.wait else done
        self._round += 1
        self._exchange = _Exchange(order, now, {Stage.READY: now + ready, Stage.DONE: now + done})
        self._flush_releases()
        self.outbox.append(Sync(self._round, updates, order))

    def stand_by(self, requests: Sequence[RemoteRequest], steps: int, order: Order) -> None:
        """Announce an express round, for requests that the drafter is up to date with."""
        numbers, bases = [r.id for r in requests], [r.synced_len - r.num_hidden for r in requests]
        message = StandBy(self._round + 1, numbers, bases, steps, order.floor, order.odds)
        self._express = _Express(message)
        self._flush_releases()
        self.outbox.append(message)

    def accepted(self, gained: list[int], last_tokens: list[int], now: float) -> None:
        """Start that round. Its Sync must follow."""
        assert self._express is not None
        self._express.asked = now
        self.outbox.append(Accepted(self._express.order.round, gained, last_tokens))

    def take_express_drafts(self) -> list[list[int]] | None:
        express, self._express = self._express, None
        return express.drafts if express else None

    def receive(self, data: bytes, now: float) -> None:
        try:
            message = wire.decode_for_target(data)
        except wire.BadFrameError as error:
            self._observer.count("bad_frames")
            if isinstance(error, wire.VersionError):
                self._refused(str(error))
            return
        match message:
            case ExpressDrafts():
                self._drafted_express(message, now)
            case Welcome():
                self._welcomed(message)
            case Refusal():
                self._refused(message.reason)
            case Drafts():
                self._drafted(message, now)

    def expire(self, stage: Stage, now: float) -> None:
        """Call once everything received has been handed in."""
        deadline = self.deadline_for(stage)
        if self._exchange and deadline is not None and now >= deadline:
            self._exchange.missed = True
            self._observer.count("missed_replies")
            self.breaker.missed()

    def tick(self, now: float, idle: bool) -> None:
        self.expire(Stage.READY, now)
        self._flush_releases()
        if self.overdue_since is not None and now - self.overdue_since >= BOUND_S:
            self._end_overdue(now)
            if self.breaker.state == "closed":  # whatever its deadline, and the misses allowed
                self.expire(Stage.READY, inf)
                self.breaker.trip()
        if now >= self._next_heartbeat:
            self._heartbeat(now, idle)
        is_there = self.drafter is not None and not self.is_draining
        if self.breaker.state == "half_open" and is_there and not self.busy:
            self._probe(now)

    def _on(self, event: LinkEvent) -> None:
        self.state = next_state(self.state, event)

    def _probe(self, now: float) -> None:
        self.sync([], Order(), now)
        assert self._exchange is not None
        deadlines = self._exchange.deadlines  # it asks for no work, so a lost one is soon repeated
        deadlines[Stage.READY] = min(deadlines[Stage.READY], now + BOUND_S)

    def _heartbeat(self, now: float, idle: bool) -> None:
        if self._unanswered_heartbeats == 0:
            self._silent_since = now
            if idle:
                self.breaker.allow_probe()  # no rounds pass that could count H down
        self._next_heartbeat = now + HEARTBEAT_S
        self._unanswered_heartbeats += 1
        if self._unanswered_heartbeats > SILENT_HEARTBEATS:
            self._on(LinkEvent.SILENCE)
            if self.drafter is not None and not self.is_draining:
                self.breaker.trip()
            if now - self._silent_since >= RECONNECT_S:
                self.wants_new_connection, self._silent_since = True, now
        self._hello()

    def _hello(self) -> None:
        held = [request.id for request in self.requests.values() if request.synced_len]
        parting = self.state is LinkState.PARTED
        self._held = max(self._held, len(held))
        self.outbox.append(
            Hello(
                self._tokenizer,
                self._vocabulary,
                self._round,
                held,
                self._instance,
                self.target,
                parting,
            )
        )

    def _end_overdue(self, now: float) -> None:
        if self.overdue_since is not None:
            self.has_stalled = now - self.overdue_since >= BOUND_S or self.breaker.misses > 1
            self.overdue_since = None

    def _flush_releases(self) -> None:
        if self._released:
            self.outbox.append(Release(self._released))
            self._released = []

    def _welcomed(self, welcome: Welcome) -> None:
        if self.drafter is None or self.drafter.instance != welcome.drafter.instance:
            had_drained = self.is_draining
            self._on(LinkEvent.RESTART)
            if had_drained:  # the successor may be another model, and may start slowly
                self.latency = DraftLatency({})
                self._hello()
            self._observer.event("link", f"{self.name} connected: {welcome.drafter.model}")
            self._resync(list(self.requests))
            self.breaker.allow_probe()
        elif not self.connected:  # the link is back, which may be long before H rounds are over
            self._exchange = None  # lost with it
            self.breaker.allow_probe()
        self.drafter, self.load, self.refusal = welcome.drafter, welcome.load, None
        self._unanswered_heartbeats = 0
        self._on(LinkEvent.WELCOME)
        self.others_requests = max(0, welcome.load.draft_requests - self._held)
        self._held = len(self.requests)
        if welcome.is_draining and not self.is_draining:
            self._on(LinkEvent.DRAIN)
            self._observer.event("link", f"{self.name} is stopping; its requests move on")

    def _refused(self, reason: str) -> None:
        if reason != self.refusal:
            self._observer.event("link", f"{self.name} refused this target: {reason}")
        self.drafter, self.refusal, self._exchange = None, reason, None
        self.load, self._unanswered_heartbeats = None, 0  # the connection works
        self._on(LinkEvent.REFUSAL)

    def _drafted_express(self, reply: ExpressDrafts, now: float) -> None:
        """The usual reply follows it, so one that does not fit is just dropped."""
        express, exchange, drafts = self._express, self._exchange, reply.drafts
        if not (express and exchange and reply.round == express.order.round == self._round):
            return
        if (
            exchange.stage == Stage.WORKING
            and not exchange.missed
            and len(drafts) == len(express.order.requests)
            and max(map(len, drafts)) <= express.order.steps
            and max(map(max, filter(None, drafts)), default=0) < self._vocabulary
        ):
            express.drafts, exchange.stage = drafts, Stage.READY
            self._end_overdue(now)
            self.breaker.replied()
            self.latency.waited_beyond_work(now - express.asked - reply.seconds, serial=True)

    def _drafted(self, reply: Drafts, now: float) -> None:
        exchange = self._exchange
        if exchange and exchange.order.branches and reply.work.rollbacks:
            share = min(1.0, reply.work.branch_hits / reply.work.rollbacks)
            self.latency.branch_hit_rate.add(share, reply.work.rollbacks)
        self.latency.learn(reply.work, is_alone=not self.others_requests)
        if reply.work.steps:
            self.timed_at = now
        self._observer.worked(reply.work)
        if exchange is None or reply.round != self._round:
            if self.state is not LinkState.PARTED:
                self._observer.count("stale_replies")
            return
        was_overdue = self.overdue_since is not None
        if reply.stage > exchange.stage:
            self._end_overdue(now)
        if exchange.stage == Stage.WORKING < reply.stage and not exchange.missed:
            self.breaker.replied()
            if exchange.order.wait and not was_overdue:  # else a round may have run meanwhile
                self.latency.waited(now - exchange.sent, reply.work, not exchange.order.ahead)
        exchange.stage = max(exchange.stage, reply.stage)
        self._resync(reply.unknown)
        for request in filter(None, map(self.requests.get, set(reply.refused))):
            self._observer.count("refusals")
            self.turned_away.append(request)
        for draft in reply.drafts:
            owner = self.requests.get(draft.request)
            if (
                owner is None
                or not owner.synced_len
                or draft.base != owner.synced_len - owner.num_hidden
            ):
                continue
            if any(max(chain.tokens, default=0) >= self._vocabulary for chain in draft.chains):
                self._observer.count("bad_frames")
                continue
            owner.offer(draft.chains)

    def _resync(self, numbers: list[int]) -> None:
        lost = [r for r in map(self.requests.get, set(numbers)) if r is not None and r.synced_len]
        for request in lost:
            request.forget_drafter()
        if lost:
            self._observer.count("resyncs", len(lost))
            self._observer.event("resync", f"{self.name} lost {len(lost)} requests; sending again")


def _update(request: RemoteRequest, verify: int) -> Update:
    tokens = request.tokens
    if request.synced_len:
        base, delta = request.synced_len - request.num_hidden, tokens[request.synced_len :]
    else:
        base, delta = 0, without(tokens, request.hidden_spans)
    request.synced_len = len(tokens)
    if request.sampling and not base:
        start = len(delta) - (len(tokens) - request.prompt_len)
        return Update(request.id, base, delta, verify, request.sampling._replace(start=start))
    return Update(request.id, base, delta, verify)
