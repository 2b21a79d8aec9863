"""A drafter's counters. Its scheduler only adds to them, and any thread may take a snapshot."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import asdict, replace

from spectre_runtime.link.protocol.drafter_end import DrafterEnd
from spectre_runtime.link.protocol.messages import DrafterLoad, Drafts, ToTarget
from spectre_runtime.link.protocol.peer import Peer
from spectre_runtime.telemetry.drafter.snapshot import (
    DrafterSnapshot,
    DrafterTotals,
    DraftWork,
    NativeCost,
    ServedTarget,
)
from spectre_runtime.telemetry.snapshot import RECENT_EVENTS, Event, NativeLoad
from spectre_runtime.telemetry.window import Window

SILENT_AFTER_S = 5.0  # a target sends a heartbeat each second

logger = logging.getLogger(__name__)


@dataclass
class _TargetUsage:
    number: int
    totals: DraftWork = field(default_factory=DraftWork)
    steps: Window = field(default_factory=Window)
    seconds: Window = field(default_factory=Window)


class DrafterStats:
    def __init__(
        self, fixed: DrafterSnapshot, end: DrafterEnd, draft_time: Window, native_time: Window
    ) -> None:
        """`fixed` holds what never changes. The scheduler fills the two windows itself."""
        self._fixed, self._end = fixed, end
        self._draft_time, self._native_time = draft_time, native_time
        self._native_delay, self._native_steps = Window(), Window()
        self._load = DrafterLoad()
        self._usage: dict[Peer, _TargetUsage] = {}
        self._numbers = count(1)
        self._events: deque[Event] = deque(maxlen=RECENT_EVENTS)

    def record_reply(self, target: bytes, message: ToTarget) -> None:
        if not isinstance(message, Drafts) or (peer := self._end.peers.get(target)) is None:
            return
        usage, work, now = self._usage.get(peer) or self._add(peer), message.work, time.monotonic()
        totals, step_seconds = usage.totals, sum(seconds for _, seconds in work.steps)
        totals.steps += len(work.steps)
        totals.step_seconds += step_seconds
        totals.prefill_tokens += work.prefill_tokens
        totals.prefill_seconds += work.prefill_seconds
        totals.rollbacks += work.rollbacks
        totals.branch_hits += work.branch_hits
        totals.refusals += len(message.refused)
        usage.steps.add(len(work.steps), now)
        usage.seconds.add(step_seconds + work.prefill_seconds, now)

    def record_native_step(self, delay_s: float) -> None:
        """`delay_s`: how long drafting held this step up."""
        now = time.monotonic()
        self._native_delay.add(delay_s, now)
        self._native_steps.add(1, now)

    def record_load(self, load: DrafterLoad) -> None:
        """Call about once a second. It also notes the targets that have come and gone."""
        self._load, peers = load, self._end.peers.values()
        for peer in peers:
            if peer not in self._usage:
                self._add(peer)
        for peer in self._usage.keys() - set(peers):
            self._event(f"{_name(peer, self._usage.pop(peer))} is gone")

    def snapshot(self) -> DrafterSnapshot:
        now, load = time.monotonic(), self._load
        # Copies, since the scheduler may change the originals meanwhile.
        targets = [_target(peer, usage, now) for peer, usage in self._usage.copy().items()]
        return replace(
            self._fixed,
            state="stopping" if self._end.is_draining else self._fixed.state,
            time=time.time(),
            targets=targets,
            draft=replace(
                self._fixed.draft,
                requests=sum(target.requests for target in targets),
                kv_tokens=load.draft_kv_tokens,
                time_share=load.draft_time_share,
            ),
            native=NativeLoad.of(load),
            native_cost=self._native_cost(now),
            totals=DrafterTotals(
                draft_seconds=self._draft_time.total,
                native_seconds=self._native_time.total,
                native_delay_seconds=self._native_delay.total,
                native_steps=int(self._native_steps.total),
                bad_frames=self._end.bad_frames,
            ),
            events=list(self._events),
        )

    def _native_cost(self, now: float) -> NativeCost:
        steps, busy = self._native_steps.per_second(now), self._native_time.per_second(now)
        if not (steps and busy):
            return NativeCost()
        delay = self._native_delay.per_second(now)
        return NativeCost(delay_ms=1e3 * delay / steps, slowdown=1 + delay / busy)

    def _add(self, peer: Peer) -> _TargetUsage:
        usage = self._usage[peer] = _TargetUsage(next(self._numbers))
        self._event(f"{_name(peer, usage)} has connected")
        return usage

    def _event(self, text: str) -> None:
        self._events.append(Event(time.time(), "link", text))
        logger.info("spectre: %s", text)


def _target(peer: Peer, usage: _TargetUsage, now: float) -> ServedTarget:
    streams, silent_s = list(peer.streams.values()), now - peer.heard
    return ServedTarget(
        number=usage.number,
        **asdict(peer.identity) if peer.identity else {},
        connected=silent_s < SILENT_AFTER_S,
        silent_s=max(0.0, silent_s),
        requests=len(streams),
        context_tokens=sum(len(stream.main.committed) for stream in streams),
        steps_per_s=usage.steps.per_second(now),
        time_share=min(1.0, usage.seconds.per_second(now)),
        totals=replace(usage.totals),
    )


def _name(peer: Peer, usage: _TargetUsage) -> str:
    name, identity = f"target {usage.number}", peer.identity
    if identity is None:
        return name
    details = f"{identity.model} on {identity.host}"
    return f"{name} ({details if details.isprintable() else ascii(details)})"
