"""A snapshot as Prometheus families."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from spectre_runtime.telemetry.drafter.metrics import drafter_families
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.families import Labels as Labels
from spectre_runtime.telemetry.families import Row as Row
from spectre_runtime.telemetry.families import choice, counters, gauge, gauges, in_seconds
from spectre_runtime.telemetry.snapshot import (
    BreakerState,
    Device,
    Drafter,
    Replica,
    Snapshot,
    Speculation,
    State,
    Target,
    Totals,
)
from spectre_runtime.tuning import MODES, ROUND_KINDS


class SnapshotCollector(Collector):
    def __init__(self, latest: Callable[[], AnySnapshot | None]) -> None:
        self._latest = latest

    def describe(self) -> Iterable[Metric]:
        # Without this, registering would take a snapshot before the server has one.
        return []

    def collect(self) -> Iterator[Metric]:
        snapshot = self._latest()
        yield gauge("up", "1 while the scheduler reports its status", snapshot is not None)
        if snapshot is not None:
            yield from (family for family in _families(snapshot) if family.samples)


def _families(snapshot: AnySnapshot) -> Iterator[Metric]:
    yield choice("state", "The deployment's state", "state", get_args(State), snapshot.state)
    yield gauge("start_time_seconds", "When the server started, as Unix time", snapshot.started)
    if isinstance(snapshot, DrafterSnapshot):
        yield from drafter_families(snapshot)
    else:
        yield from _target_families(snapshot)
    yield from _devices(snapshot.devices)


def _target_families(snapshot: Snapshot) -> Iterator[Metric]:
    yield from _target(snapshot.target)
    yield from _speculation(snapshot.speculation)
    yield gauge(
        "speculation_age_seconds",
        "Time since a round with drafts renewed T_D, T_T, L, r, r* and the acceptance",
        snapshot.speculation_age,
    )
    yield from _totals(snapshot.totals)
    yield from _drafters(snapshot.drafters)
    yield from _replicas(snapshot.replicas)


def _target(target: Target) -> Iterator[Metric]:
    yield gauges("target_info", "The target's model", [({"model": target.model}, 1)])
    for name, meaning, value in (
        ("running_requests", "Requests in the batch", target.running),
        ("queued_requests", "Requests waiting for the batch", target.queued),
        ("kv_tokens", "KV tokens held by requests", target.kv_tokens),
        ("kv_capacity_tokens", "Size of the KV pool", target.kv_capacity),
        ("tokens_per_second", "Recent output rate", target.tokens_per_s),
        ("time_to_first_token_seconds", "Smoothed time to first token", in_seconds(target.ttft_ms)),
        ("time_per_token_seconds", "Smoothed time per later token", in_seconds(target.tpot_ms)),
    ):
        yield gauge(f"target_{name}", meaning, value)


def _speculation(now: Speculation) -> Iterator[Metric]:
    yield choice("mode", "The mode setting", "mode", MODES, now.mode)
    yield choice("last_round", "The kind of the last round", "kind", ROUND_KINDS, now.last_round)
    for name, meaning, value in (
        ("gamma", "Tokens verified for each request in a round", now.gamma),
        ("draft_step_seconds", "T_D, one draft step", in_seconds(now.t_draft_ms)),
        ("verify_step_seconds", "T_T, one verification", in_seconds(now.t_target_ms)),
        ("accept_length_tokens", "L, tokens gained from a valid draft", now.accept_length),
        ("rollback_ratio", "r, the smoothed share of the batch rolled back", now.rollback_ratio),
        ("critical_rollback_ratio", "r*, where parallel and ordinary rounds tie", now.r_star),
        ("speedup_ratio", "Estimated speed over plain decoding", now.speedup),
        ("branch_hit_ratio", "Share of rollbacks that found a branch ready", now.branch_hit_rate),
        ("lookup_enabled", "1 while lookup is on and the mode uses it", now.uses_lookup),
    ):
        yield gauge(name, meaning, value)
    yield gauges(
        "acceptance_ratio",
        "Share of drafts accepted, by position from 1",
        [({"position": str(n)}, share) for n, share in enumerate(now.acceptance_by_position, 1)],
    )


def _totals(totals: Totals) -> Iterator[Metric]:
    for name, meaning, value in (
        ("tokens", "Tokens that clients received", totals.tokens),
        ("prefill_tokens", "Prompt tokens that the target prefilled", totals.prefill_tokens),
        ("drafted_tokens", "Drafts verified", totals.drafted),
        ("accepted_tokens", "Drafts accepted", totals.accepted),
        ("requests", "Requests served", totals.requests),
        ("request_rounds", "The sum of every round's batch size", totals.request_rounds),
        ("drafted_request_rounds", "Request rounds with drafts", totals.drafted_request_rounds),
        ("lookup_rounds", "Serial rounds that asked no drafter", totals.lookup_rounds),
        ("mode_switches", "Rounds of another kind than the one before", totals.mode_switches),
        ("rollbacks", "Requests rolled back", totals.rollbacks),
        ("branch_hits", "Rollbacks that found a branch ready", totals.branch_hits),
        ("draft_steps", "Draft steps run for this target", totals.draft_steps),
        ("stale_replies", "Replies dropped as out of date", totals.stale_replies),
        ("missed_replies", "Replies that missed their deadline", totals.missed_replies),
        ("bad_frames", "Frames that the target dropped as malformed", totals.bad_frames),
        ("resyncs", "Contexts sent again in full", totals.resyncs),
        ("refusals", "Requests that an overloaded drafter turned away", totals.refusals),
        ("breaker_trips", "Times that a circuit breaker opened", totals.breaker_trips),
    ):
        yield counters(name, meaning, [({}, value)])
    yield counters(
        "rounds", "Rounds by kind", [({"kind": kind}, n) for kind, n in totals.rounds.items()]
    )
    sources = [({"source": name}, source) for name, source in totals.by_source.items()]
    yield counters(
        "source_drafted_tokens",
        "Drafts verified, by source",
        [(at, source.drafted) for at, source in sources],
    )
    yield counters(
        "source_accepted_tokens",
        "Drafts accepted, by source",
        [(at, source.accepted) for at, source in sources],
    )
    yield counters(
        "plain_requests",
        "Requests that cannot speculate, by reason",
        [({"reason": reason}, n) for reason, n in totals.plain_requests.items()],
    )
    seconds = totals.seconds
    yield counters(
        "phase_seconds",
        "Time spent in each phase of the work",
        [({"phase": phase}, getattr(seconds, phase)) for phase in seconds.__struct_fields__],
    )


def _drafters(drafters: Sequence[Drafter]) -> Iterator[Metric]:
    # Numbered rather than named by endpoint, which changes at every start.
    numbered = [({"drafter": str(n)}, drafter) for n, drafter in enumerate(drafters, 1)]

    def each(name: str, meaning: str, read: Callable[[Drafter], float | None]) -> Metric:
        return gauges(f"drafter_{name}", meaning, [(at, read(d)) for at, d in numbered])

    yield gauges(
        "drafter_info",
        "A drafter's model",
        [(at | {"model": d.model or ""}, 1) for at, d in numbered],
    )
    yield gauges(
        "drafter_breaker_state",
        "1 for the circuit breaker's state",
        [
            (at | {"state": state}, d.breaker == state)
            for at, d in numbered
            for state in get_args(BreakerState)
        ],
    )
    yield each("connected", "1 while it answers", lambda d: d.connected)
    yield each("consecutive_misses", "Replies missed in a row", lambda d: d.misses)
    yield each("retry_in_rounds", "Rounds until the breaker retries", lambda d: d.retry_in_rounds)
    yield each("assigned_requests", "This target's requests on it", lambda d: d.requests)
    yield each("compressed_requests", "Those with a cut prompt", lambda d: d.compressed_requests)
    yield each("link_latency_seconds", "Latency of the link", lambda d: in_seconds(d.link_ms))
    yield each("draft_kv_tokens", "KV tokens held for drafts", lambda d: d.draft_kv_tokens)
    yield each("kv_capacity_tokens", "Size of its KV pool", lambda d: d.kv_capacity)
    yield each("draft_time_ratio", "Share of time spent drafting", lambda d: d.draft_time_share)
    yield each("native_time_ratio", "Share of time on its own users", lambda d: d.native.time_share)
    yield each("native_kv_tokens", "KV tokens of its own users", lambda d: d.native.kv_tokens)
    yield each("native_running_requests", "Its own requests running", lambda d: d.native.running)
    yield each("native_queued_requests", "Its own requests waiting", lambda d: d.native.queued)
    yield each("native_tokens_per_second", "Its own output rate", lambda d: d.native.tokens_per_s)
    yield counters(
        "drafter_bad_frames",
        "Frames that it dropped as malformed, from any peer",
        [(at, d.bad_frames) for at, d in numbered],
    )


def _replicas(replicas: Sequence[Replica]) -> Iterator[Metric]:
    def each(read: Callable[[Replica], float | None]) -> list[Row]:
        return [({"replica": str(n)}, read(replica)) for n, replica in enumerate(replicas)]

    yield gauges("replica_up", "1 while it reports", each(lambda r: r.state != "silent"))
    yield gauges("replica_running_requests", "Requests in its batch", each(lambda r: r.running))
    yield gauges("replica_queued_requests", "Requests waiting for it", each(lambda r: r.queued))
    yield gauges("replica_kv_tokens", "KV tokens held by requests", each(lambda r: r.kv_tokens))
    yield counters("replica_tokens", "Tokens that clients received", each(lambda r: r.tokens))
    yield counters("replica_accepted_tokens", "Drafts accepted", each(lambda r: r.accepted))


def _devices(devices: Sequence[Device]) -> Iterator[Metric]:
    labelled = [
        ({"device": d.name, "kind": d.kind, "roles": ",".join(d.roles)}, d) for d in devices
    ]
    for name, meaning, field in (
        ("load_ratio", "Share of time busy", "load"),
        ("memory_used_bytes", "Memory in use", "memory_used"),
        ("memory_capacity_bytes", "Memory in all", "memory_total"),
        ("power_watts", "Power drawn", "power_w"),
    ):
        yield gauges(f"device_{name}", meaning, [(at, getattr(d, field)) for at, d in labelled])
