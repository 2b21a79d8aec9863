"""What `status` and the monitor both say: which figures are old, and which drafters are out."""

from collections.abc import Sequence

from spectre_cli.tui.figures import duration
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget
from spectre_runtime.telemetry.snapshot import OLD_AFTER_S, Drafter, Snapshot, Speculation


def old_measurements(now: Snapshot) -> str | None:
    """For T_D, T_T, L, r, r* and the acceptance, which only rounds with drafts renew."""
    return _old(now.speculation_age)


def old_rounds(now: Snapshot) -> str | None:
    """For the speed-up and the latencies, which any round renews."""
    if now.target.running or not now.recent_rounds:
        return None
    return _old(now.time - now.recent_rounds[-1].time)


def lookup_state(now: Speculation) -> str | None:
    """None for an older target, which has no lookup."""
    if now.lookup is None:
        return None
    if now.uses_lookup:
        return "on"
    return f"not used in mode {now.mode}" if now.lookup else "off"


def is_drafting(drafter: Drafter) -> bool:
    return drafter.connected and drafter.breaker == "closed"


def is_out(drafter: Drafter) -> bool:
    """A stop that it has announced is no fault."""
    return not (is_drafting(drafter) or drafter.draining)


def why_degraded(now: Snapshot) -> str | None:
    silent = [number for number, each in enumerate(now.replicas) if each.state == "silent"]
    if len(silent) > 1:
        return f"{len(silent)} of {len(now.replicas)} replicas are silent"
    return f"replica {silent[0]} is silent" if silent else drafters_out(now.drafters)


def drafters_out(drafters: Sequence[Drafter]) -> str | None:
    out = [(number, each) for number, each in enumerate(drafters, 1) if is_out(each)]
    if len(out) != 1:
        return f"{len(out)} of {len(drafters)} drafters are out" if out else None
    ((number, drafter),) = out
    name = f"drafter {number}" if len(drafters) > 1 else "the drafter"
    if drafter.refusal:
        return f"{name} refused this target"
    return f"{name} misses deadlines" if drafter.connected else f"{name} is not connected"


def target_place(target: ServedTarget, drafter: DrafterSnapshot) -> str:
    place = target.url_from(drafter.host) or "(an older release, which gives no name)"
    return place if target.replica is None else f"{place} replica {target.replica}"


def _old(age: float | None) -> str | None:
    return f"{duration(age)} old" if age is not None and age > OLD_AFTER_S else None
