"""A snapshot in a few lines of text."""

from spectre_cli.reports.notes import lookup_state, old_measurements, old_rounds, why_degraded
from spectre_cli.reports.rows import SHOWN_EVENTS as SHOWN_EVENTS
from spectre_cli.reports.rows import known, native_load, row, show_events, show_state
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot, Speculation, Totals


def show_status(snapshot: Snapshot) -> None:
    target, now = snapshot.target, snapshot.speculation
    cause = why_degraded(snapshot) if snapshot.state == "degraded" else None
    show_state(snapshot.state, cause)
    row("target", target.model, target.url, target.pid and f"pid {target.pid}")
    row(
        "",
        f"{known(target.running)} running, {known(target.queued)} queued",
        f"{known(target.tokens_per_s, '.1f')} tokens/s",
        f"KV {known(target.kv_tokens, ',')} of {known(target.kv_capacity, ',')}",
    )
    for number, replica in enumerate(snapshot.replicas):
        row(
            f"replica {number}",
            replica.state,
            f"{known(replica.running)} running, {known(replica.queued)} queued",
            f"{known(replica.tokens_per_s, '.1f')} tokens/s",
            f"{known(replica.accepted, ',')} drafts accepted",
        )
    for drafter in snapshot.drafters:
        _show_drafter(drafter)
    if not snapshot.drafters:
        row("drafter", "none")
    if lookup := lookup_state(now):
        row("lookup", lookup)
    last = now.last_round and f"last round {now.last_round}"
    row("mode", now.mode, f"γ {now.gamma}", last, now.reason and f"({now.reason})")
    row("measured", measurements(now), _marked(old_measurements(snapshot)))
    if now.speedup:
        speedup = f"about {now.speedup:.2f}× plain decoding"
        row("speed-up", speedup, now.limit, _marked(old_rounds(snapshot)))
    elif now.limit:
        row("limit", now.limit)
    for fallback in (*now.fallbacks, *(f for d in snapshot.drafters for f in d.fallbacks)):
        row("fallback", fallback)
    _show_totals(snapshot.totals)
    show_events(snapshot.events, snapshot.time)


def measurements(now: Speculation) -> str:
    return (
        f"T_D {known(now.t_draft_ms, '.1f')} ms  T_T {known(now.t_target_ms, '.1f')} ms  "
        f"L {known(now.accept_length, '.2f')}  r* {known(now.r_star, '.2f')}  "
        f"r {known(now.rollback_ratio, '.2f')}"
    )


def _marked(note: str | None) -> str | None:
    return note and f"({note})"


def _show_drafter(drafter: Drafter) -> None:
    where = f"pid {drafter.pid}" if drafter.pid else drafter.endpoint
    row("drafter", drafter.model, drafter.url, where)
    if drafter.draining:
        row("", "stopping" if drafter.connected else "stopped")
        return
    if not drafter.connected:
        row("", "not connected", drafter.refusal)
        return
    row(
        "",
        f"breaker {drafter.breaker}",
        f"draft KV {known(drafter.draft_kv_tokens, ',')}",
        f"native: {native_load(drafter.native)}",
    )


def _show_totals(totals: Totals) -> None:
    row("rounds", *(f"{count:,} {kind}" for kind, count in totals.rounds.items()))
    row(
        "totals",
        f"{totals.tokens:,} tokens",
        f"{totals.accepted:,} of {totals.drafted:,} drafts accepted",
        f"{totals.missed_replies:,} missed and {totals.stale_replies:,} stale replies",
    )
    for name, source in totals.by_source.items():
        if source.drafted:
            row(
                "",
                f"{name + ':':<7} {source.accepted:,} of {source.drafted:,} accepted",
                totals.tokens and f"{source.accepted / totals.tokens:.0%} of all tokens",
                name == "lookup" and f"{totals.lookup_rounds:,} lookup-only rounds",
            )
    if totals.plain_requests:
        row("undrafted", *(f"{count:,} for {why}" for why, count in totals.plain_requests.items()))
