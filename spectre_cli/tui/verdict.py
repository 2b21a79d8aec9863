"""The first line: whether things are well, how fast, and what holds them back."""

from dataclasses import dataclass

from rich.style import Style

from spectre_cli.reports.notes import is_out, why_degraded
from spectre_cli.tui.figures import duration, labelled, percent, plural, rate, ratio
from spectre_cli.tui.lines import Line, text
from spectre_cli.tui.palette import ACCENT, BAD, BOLD, GOOD, MUTED, REVERSE, WARN
from spectre_cli.tui.view import Link
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, DrafterSnapshot
from spectre_runtime.telemetry.snapshot import Snapshot

# The estimate wobbles around 1 in plain rounds, which is no cause for alarm.
SLOWER_BELOW = 0.95
FASTER_ABOVE = 1.05


@dataclass(frozen=True)
class Health:
    word: str
    style: Style


def judge(now: AnySnapshot | None, link: Link) -> Health:
    if now is None:
        return Health("WAITING", ACCENT)
    if link.silent_s is not None:
        return Health(f"STALE {duration(link.silent_s)}", BAD)
    if now.state in ("starting", "stopping"):
        return Health(now.state.upper(), ACCENT)
    if isinstance(now, DrafterSnapshot):
        return _drafter_health(now)
    if now.state == "degraded" or any(map(is_out, now.drafters)):
        return Health("DEGRADED", WARN)
    if _is_idle(now):
        return Health("IDLE", MUTED)
    speedup = now.speculation.speedup
    if speedup is not None and speedup < SLOWER_BELOW and now.speculation.mode != "off":
        return Health("SLOWER", WARN)
    return Health("HEALTHY", GOOD)


def verdict_line(now: AnySnapshot | None, link: Link) -> Line:
    health = judge(now, link)
    badge = text(f" {health.word} ", health.style + REVERSE) + text(" ")
    if now is None:
        return badge + text(f"for {link.source}")
    if link.silent_s is not None:
        return badge + text(link.problem or "The server's figures have stopped changing.")
    if isinstance(now, DrafterSnapshot):
        return badge + _drafter_summary(now)
    line = badge + text(rate(now.target.tokens_per_s), BOLD) + text(" tok/s  ", MUTED)
    cause = why_degraded(now) if health.word == "DEGRADED" else None
    if _is_idle(now):
        return line + text("no requests", MUTED) + text(f"  {cause or ''}", BOLD)
    speedup, limit = now.speculation.speedup, cause or now.speculation.limit
    line += labelled("est. speed-up", ratio(speedup, "×"), _speedup_style(speedup))
    return line + text(f"  {limit or ''}", BOLD)


def _drafter_health(now: DrafterSnapshot) -> Health:
    if now.state == "degraded":
        return Health("DEGRADED", WARN)
    is_busy = now.draft.time_share or now.native.running or now.native.tokens_per_s
    return Health("HEALTHY", GOOD) if is_busy else Health("IDLE", MUTED)


def _drafter_summary(now: DrafterSnapshot) -> Line:
    line = text(plural(sum(target.connected for target in now.targets), "target") + "  ", BOLD)
    line += labelled("drafting", percent(now.draft.time_share)) + text("  ")
    if now.native_cost.slowdown is None:
        return line + text("no native requests", MUTED)
    return line + labelled("native slowdown", ratio(now.native_cost.slowdown, "×"))


def _is_idle(now: Snapshot) -> bool:
    return not (now.target.running or now.target.queued or now.target.tokens_per_s)


def _speedup_style(speedup: float | None) -> Style:
    if speedup is None or SLOWER_BELOW <= speedup <= FASTER_ABOVE:
        return BOLD
    return (GOOD if speedup > 1 else WARN) + BOLD
