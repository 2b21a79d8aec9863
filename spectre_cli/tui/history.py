"""What a run of snapshots adds up to, in bounded memory."""

from msgspec import Struct

from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.snapshot import Event, RoundRecord, Snapshot
from spectre_runtime.tuning import ROUND_KINDS, RoundKind

# Snapshots come a second apart, so this is the longest window and a little more.
KEPT_POINTS = 3700
KEPT_ROUNDS = 512
KEPT_EVENTS = 256
# A longer silence is a hole in the charts, not a slow poll.
LONGEST_STEP_S = 5.0


class ChartPoint(Struct, frozen=True):
    """What the charts need of one snapshot."""

    time: float
    gains: dict[str, float]  # of counters and of `seconds`, since the snapshot before
    figures: dict[str, float | None]
    kind: RoundKind | None = None  # the commonest; None while no round runs


class History(Struct, frozen=True):
    """Immutable, so that a paused screen can keep the one that it shows."""

    latest: AnySnapshot | None = None
    points: tuple[ChartPoint, ...] = ()
    rounds: tuple[RoundRecord, ...] = ()
    events: tuple[Event, ...] = ()  # as they arrived: they come from several processes

    def extended(self, now: AnySnapshot) -> "History":
        before, points, rounds, events = self.latest, self.points, self.rounds, self.events
        if before and before.started != now.started:
            if before.started and now.started:
                events += (Event(now.started, "restart", f"the {now.role} started again"),)
            before, rounds = None, ()
        if points and now.time < points[-1].time:  # the server's clock was set back
            points = ()
        seen = set(events) if now.events else set()
        events += tuple(event for event in now.events if event not in seen)
        if isinstance(now, Snapshot):
            last = rounds[-1].number if rounds else -1
            rounds += tuple(each for each in now.recent_rounds if each.number > last)
        points += (_point(now, _gains(before, now)),)
        return History(now, points[-KEPT_POINTS:], rounds[-KEPT_ROUNDS:], events[-KEPT_EVENTS:])


def _gains(before: AnySnapshot | None, now: AnySnapshot) -> dict[str, float]:
    if before is None or not 0 <= now.time - before.time <= LONGEST_STEP_S:
        return {}
    gains = {"seconds": now.time - before.time}
    if isinstance(now, Snapshot) and isinstance(before, Snapshot):
        gained = now.totals - before.totals
        gains.update(gained.rounds.items(), tokens=gained.tokens, switches=gained.mode_switches)
        gains |= {name: getattr(gained.seconds, name) for name in ("verify", "wait", "prefill")}
        gains |= {n: getattr(gained, n) for n in ("prompt_tokens", "cached_tokens", "retractions")}
    return {name: gain for name, gain in gains.items() if gain > 0}


def _point(now: AnySnapshot, gains: dict[str, float]) -> ChartPoint:
    load = now.native if isinstance(now, DrafterSnapshot) else now.target
    figures = {"tokens_per_s": load.tokens_per_s, "running": load.running, "queued": load.queued}
    figures |= {f"load {device.name}": device.load for device in now.devices}
    if isinstance(now, DrafterSnapshot):
        figures |= {"drafting": now.draft.time_share, "native_delay_ms": now.native_cost.delay_ms}
        figures |= {f"target {target.number}": target.time_share for target in now.targets}
        return ChartPoint(now.time, gains, figures)
    for drafter in now.drafters:
        figures[f"drafting {drafter.endpoint}"] = drafter.draft_time_share
        figures[f"native {drafter.endpoint}"] = drafter.native.tokens_per_s
    # The server keeps reporting its last averages, so those that no round renewed are left out.
    target, plan = now.target, now.speculation
    kinds = [kind for kind in ROUND_KINDS if kind in gains]
    if not (kinds or target.running):
        return ChartPoint(now.time, gains, figures)
    figures |= {"ttft_ms": target.ttft_ms, "tpot_ms": target.tpot_ms, "speedup": plan.speedup}
    kind = max(kinds, key=gains.__getitem__, default=plan.last_round)
    if kind not in (None, "plain"):
        figures |= {"rollback_ratio": plan.rollback_ratio, "r_star": plan.r_star}
    return ChartPoint(now.time, gains, figures, kind)
