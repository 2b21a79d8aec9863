"""The first line: whether things are well, how fast, and what holds them back."""

from spectre_cli.reports.figures import duration, figure, percent, plural, rate
from spectre_cli.reports.notes import FASTER_ABOVE, SLOWER_BELOW, is_out, why_degraded
from spectre_cli.tui.lines import Line, labelled, muted, text
from spectre_cli.tui.palette import ACCENT, BAD, BOLD, GOOD, MUTED, REVERSE, WARN
from spectre_cli.tui.view import FeedState
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.snapshot import Snapshot

STYLES = {"HEALTHY": GOOD, "SLOWER": WARN, "DEGRADED": WARN, "IDLE": MUTED, "STALE": BAD}


def verdict_line(now: AnySnapshot | None, feed: FeedState) -> Line:
    if now is None:
        verdict, summary = "WAITING", text(f"for {feed.source}")
    elif feed.silent_s is not None:
        verdict = f"STALE {duration(feed.silent_s)}"
        summary = text(feed.problem or "The server's figures have stopped changing.")
    else:
        verdict, summary = _drafter(now) if isinstance(now, DrafterSnapshot) else _target(now)
        if now.state != "ready":
            verdict = now.state.upper()
    style = STYLES.get(verdict.split()[0], ACCENT)
    return text(f" {verdict} ", style + REVERSE) + text(" ") + summary


def _target(now: Snapshot) -> tuple[str, Line]:
    target, speedup = now.target, now.speculation.speedup
    has_fault = now.state == "ready" and any(map(is_out, now.drafters))
    is_degraded = has_fault or now.state == "degraded"
    cause = why_degraded(now) if is_degraded else None
    line = text(rate(target.tokens_per_s), BOLD) + muted(" tok/s  ")
    if target.running or target.queued or target.tokens_per_s:
        is_slower = speedup is not None and speedup < SLOWER_BELOW
        style = WARN if is_slower else GOOD if (speedup or 0) > FASTER_ABOVE else None
        line += labelled("est. speed-up", figure(speedup, unit="×"), BOLD + style)
        verdict = "SLOWER" if is_slower and now.speculation.mode != "off" else "HEALTHY"
        cause = cause or now.speculation.limit
    else:
        verdict, line = "IDLE", line + muted("no requests")
    return "DEGRADED" if is_degraded else verdict, line + text(f"  {cause or ''}", BOLD)


def _drafter(now: DrafterSnapshot) -> tuple[str, Line]:
    line = text(plural(now.connected_targets, "target") + "  ", BOLD)
    line += labelled("drafting", percent(now.draft.time_share) + "  ")
    if now.native_cost.slowdown is None:
        line += muted("no native requests")
    else:
        line += labelled("native slowdown", figure(now.native_cost.slowdown, unit="×"))
    is_busy = now.draft.time_share or now.native.running or now.native.tokens_per_s
    return "HEALTHY" if is_busy else "IDLE", line
