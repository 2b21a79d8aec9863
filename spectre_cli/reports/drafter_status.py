"""A drafter's snapshot in a few lines of text."""

from spectre_cli.reports.notes import target_place
from spectre_cli.reports.rows import known, native_load, row, show_events, show_state
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget


def show_drafter_status(now: DrafterSnapshot) -> None:
    draft, native, cost = now.draft, now.native, now.native_cost
    show_state(now.state)
    row("drafter", now.model, now.url, now.pid and f"pid {now.pid}", now.borrowed and "borrowed")
    row("link", now.link or "?")
    for target in now.targets:
        _show_target(target, now)
    if not now.targets:
        row("target", "none")
    row(
        "drafting",
        f"{known(draft.time_share, '.0%')} of the time",
        f"KV {known(draft.kv_tokens, ',')} of at most {known(draft.kv_limit, ',')}",
    )
    row(
        "native",
        native_load(native),
        f"{known(native.time_share, '.0%')} of the time",
        f"KV {known(native.kv_tokens, ',')} of {known(now.kv_capacity, ',')}",
    )
    if cost.slowdown is None:
        row("cost", "no native steps lately")
    else:
        row(
            "cost",
            f"a native step waits {known(cost.delay_ms, '.1f')} ms for drafts, "
            f"and so takes {cost.slowdown:.2f}× as long",
        )
    for fallback in now.fallbacks:
        row("fallback", fallback)
    show_events(now.events, now.time)


def _show_target(target: ServedTarget, drafter: DrafterSnapshot) -> None:
    silence = not target.connected and f"silent for {target.silent_s:.0f} s"
    row(f"target {target.number}", target.model, target_place(target, drafter), silence)
    row(
        "",
        f"{target.requests} requests",
        f"{target.steps_per_s:.1f} steps/s",
        f"{target.time_share:.0%} of the time",
        f"{target.totals.steps:,} steps in all",
        target.totals.refusals and f"{target.totals.refusals:,} requests refused",
    )
