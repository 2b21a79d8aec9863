"""What a run of snapshots adds up to, in bounded memory."""

from collections import deque

from msgspec import Struct

from spectre_runtime.telemetry.deduplication import SnapshotDeduplicator
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.snapshot import Event, Round, Snapshot
from spectre_runtime.tuning import ROUND_KINDS, RoundKind

# Snapshots come a second apart, so this is the longest window and a little more.
KEPT_SAMPLES = 3700
KEPT_ROUNDS = 512
KEPT_EVENTS = 256
# A longer silence is a hole in the charts, not a slow poll.
LONGEST_STEP_S = 5.0


class Work(Struct, frozen=True, kw_only=True):
    """What the counters gained between two snapshots."""

    seconds: float = 0.0
    rounds: dict[RoundKind, int] = {}
    switches: int = 0
    tokens: int = 0
    verify_s: float = 0.0
    wait_s: float = 0.0
    prefill_s: float = 0.0


class Sample(Struct, frozen=True, kw_only=True):
    """The charted figures of one snapshot. Those of rounds are None while no round runs."""

    time: float
    work: Work
    tokens_per_s: float | None
    running: int | None
    queued: int | None
    device_load: dict[str, float | None]  # by name
    # A target's
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    kind: RoundKind | None = None
    speedup: float | None = None
    rollback_ratio: float | None = None
    r_star: float | None = None
    native_tokens_per_s: dict[str, float | None] = {}  # by endpoint
    draft_time_share: dict[str, float | None] = {}
    # A drafter's
    drafting_share: float | None = None
    target_time_share: dict[int, float] = {}  # by number
    native_delay_ms: float | None = None


class History:
    def __init__(self) -> None:
        self.latest: AnySnapshot | None = None
        self.samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self.rounds: deque[Round] = deque(maxlen=KEPT_ROUNDS)
        self.events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._deduplicator = SnapshotDeduplicator()

    def add(self, snapshot: AnySnapshot) -> None:
        before, self.latest = self.latest, snapshot
        if before is not None and before.started != snapshot.started:
            self.rounds.clear()
            if before.started and snapshot.started:
                text = f"the {snapshot.role} started again"
                self.events.append(Event(snapshot.started, "restart", text))
            before = None
        if self.samples and snapshot.time < self.samples[-1].time:
            # The server's clock was set back. Charts need their times in order.
            self.samples.clear()
        fresh = self._deduplicator.trim(snapshot)
        self.events.extend(fresh.events)
        work = _work_between(before, snapshot)
        if isinstance(fresh, DrafterSnapshot):
            self.samples.append(_drafter_sample(fresh, work))
        else:
            self.rounds.extend(fresh.recent_rounds)
            self.samples.append(_sample(fresh, work))


def _work_between(before: AnySnapshot | None, after: AnySnapshot) -> Work:
    if before is None or not 0 <= after.time - before.time <= LONGEST_STEP_S:
        return Work()
    if isinstance(before, DrafterSnapshot) or isinstance(after, DrafterSnapshot):
        return Work(seconds=after.time - before.time)
    old, new = before.totals, after.totals
    gained = {kind: new.rounds.get(kind, 0) - old.rounds.get(kind, 0) for kind in ROUND_KINDS}
    return Work(
        seconds=after.time - before.time,
        rounds={kind: count for kind, count in gained.items() if count > 0},
        switches=new.mode_switches - old.mode_switches,
        tokens=new.tokens - old.tokens,
        verify_s=new.seconds.verify - old.seconds.verify,
        wait_s=new.seconds.wait - old.seconds.wait,
        prefill_s=new.seconds.prefill - old.seconds.prefill,
    )


def _sample(snapshot: Snapshot, work: Work) -> Sample:
    target, now, drafters = snapshot.target, snapshot.speculation, snapshot.drafters
    busy = bool(work.rounds or target.running)
    kind = max(work.rounds, key=work.rounds.__getitem__, default=now.last_round) if busy else None
    speculating = kind not in (None, "plain")
    return Sample(
        time=snapshot.time,
        work=work,
        tokens_per_s=target.tokens_per_s,
        running=target.running,
        queued=target.queued,
        ttft_ms=target.ttft_ms if busy else None,
        tpot_ms=target.tpot_ms if busy else None,
        kind=kind,
        speedup=now.speedup if busy else None,
        rollback_ratio=now.rollback_ratio if speculating else None,
        r_star=now.r_star if speculating else None,
        native_tokens_per_s={each.endpoint: each.native.tokens_per_s for each in drafters},
        draft_time_share={each.endpoint: each.draft_time_share for each in drafters},
        device_load={device.name: device.load for device in snapshot.devices},
    )


def _drafter_sample(snapshot: DrafterSnapshot, work: Work) -> Sample:
    return Sample(
        time=snapshot.time,
        work=work,
        tokens_per_s=snapshot.native.tokens_per_s,
        running=snapshot.native.running,
        queued=snapshot.native.queued,
        device_load={device.name: device.load for device in snapshot.devices},
        drafting_share=snapshot.draft.time_share,
        target_time_share={target.number: target.time_share for target in snapshot.targets},
        native_delay_ms=snapshot.native_cost.delay_ms,
    )
