"""A drafter's own snapshot as Prometheus families.

A target reports on its drafters as `spectre_drafter_*`. These names differ, so that a sum over a
fleet counts nothing twice.
"""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric

from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget
from spectre_runtime.telemetry.families import Row, counters, gauge, gauges, in_seconds


def drafter_families(now: DrafterSnapshot) -> Iterator[Metric]:
    labels = {"model": now.model, "link": now.link or "", "borrowed": str(now.borrowed).lower()}
    yield gauges("drafting_info", "The drafter's model and link", [(labels, 1)])
    draft, native, cost, totals = now.draft, now.native, now.native_cost, now.totals
    for name, meaning, value in (
        ("drafting_targets", "Targets connected", sum(each.connected for each in now.targets)),
        ("drafting_requests", "Requests of every target", draft.requests),
        ("drafting_kv_tokens", "KV tokens held for drafts", draft.kv_tokens),
        ("drafting_kv_limit_tokens", "The most that drafts may hold", draft.kv_limit),
        ("drafting_kv_capacity_tokens", "Size of the KV pool", now.kv_capacity),
        ("drafting_time_ratio", "Share of time spent drafting", draft.time_share),
        ("native_running_requests", "Its own requests running", native.running),
        ("native_queued_requests", "Its own requests waiting", native.queued),
        ("native_tokens_per_second", "Its own output rate", native.tokens_per_s),
        ("native_kv_tokens", "KV tokens of its own users", native.kv_tokens),
        ("native_time_ratio", "Share of time on its own users", native.time_share),
        ("native_step_delay_seconds", "A native step's wait for drafts", in_seconds(cost.delay_ms)),
        ("native_slowdown_ratio", "Native steps with those waits, over without", cost.slowdown),
    ):
        yield gauge(name, meaning, value)
    for name, meaning, value in (
        ("drafting_seconds", "Time spent drafting", totals.draft_seconds),
        ("drafting_bad_frames", "Frames dropped as malformed", totals.bad_frames),
        ("native_seconds", "Time in native steps", totals.native_seconds),
        ("native_delay_seconds", "Native steps' waits for drafts", totals.native_delay_seconds),
        ("native_steps", "Native steps", totals.native_steps),
    ):
        yield counters(name, meaning, [({}, value)])
    yield from _targets(now.targets)


def _targets(targets: Sequence[ServedTarget]) -> Iterator[Metric]:
    def each(read: Callable[[ServedTarget], float]) -> list[Row]:
        return [({"target": str(target.number)}, read(target)) for target in targets]

    yield gauges("served_info", "A target's model and place", [(_labels(t), 1) for t in targets])
    for name, meaning, rows in (
        ("connected", "1 while it is heard", each(lambda t: t.connected)),
        ("requests", "Its requests on this drafter", each(lambda t: t.requests)),
        ("context_tokens", "Tokens of those requests", each(lambda t: t.context_tokens)),
        ("time_ratio", "Share of time in steps for it", each(lambda t: t.time_share)),
    ):
        yield gauges(f"served_{name}", meaning, rows)
    for name, meaning, rows in (
        ("steps", "Draft steps for it", each(lambda t: t.totals.steps)),
        ("step_seconds", "Time in those steps", each(lambda t: t.totals.step_seconds)),
        ("prefill_tokens", "Tokens prefilled for it", each(lambda t: t.totals.prefill_tokens)),
        ("prefill_seconds", "Time in those prefills", each(lambda t: t.totals.prefill_seconds)),
        ("rollbacks", "Requests rolled back", each(lambda t: t.totals.rollbacks)),
        ("branch_hits", "Rollbacks that found a branch", each(lambda t: t.totals.branch_hits)),
        ("refusals", "Requests turned away", each(lambda t: t.totals.refusals)),
    ):
        yield counters(f"served_{name}", meaning, rows)


def _labels(target: ServedTarget) -> dict[str, str]:
    return {
        "target": str(target.number),
        "model": target.model or "",
        "host": target.host or "",
        "url": target.url or "",
        "replica": "" if target.replica is None else str(target.replica),
    }
