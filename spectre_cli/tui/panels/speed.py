"""How fast a target serves: throughput, speed-up, latencies, and where its time goes."""

from spectre_cli.reports.figures import count, duration, latency, percent, rate
from spectre_cli.reports.notes import SLOWER_BELOW, old_rounds
from spectre_cli.tui.charts import ChartLine, bars, line_chart, meter, round_top
from spectre_cli.tui.lines import (
    Body,
    Line,
    divide,
    justified,
    labelled,
    muted,
    spread,
    table_row,
    text,
)
from spectre_cli.tui.palette import ACCENT, BOLD, FAINT, GOOD, KIND_STYLES, MUTED, WARN
from spectre_cli.tui.timeline import Timeline
from spectre_cli.tui.view import View
from spectre_runtime.telemetry.snapshot import Snapshot


def throughput(view: View[Snapshot], width: int, height: int) -> Body:
    """Tokens a second, in the colour of the rounds that made them."""
    timeline, totals = Timeline(view, width, height), view.now.totals
    seconds = view.gains["seconds"]
    kinds = [column[-1].kind if column else None for column in view.columns(timeline.width)]
    chart = timeline.bars("tokens_per_s", [KIND_STYLES[kind or "plain"] for kind in kinds])
    service = _service(view, timeline.figures_width)
    rates = timeline.table(
        [
            ("tok/s now", rate(view.now.target.tokens_per_s)),
            ("mean", rate(view.gains["tokens"] / seconds if seconds else None)),
            ("peak", rate(view.peak("tokens_per_s"))),
        ]
    )
    in_all = [("all tokens", count(totals.tokens)), ("all requests", count(totals.requests))]
    in_all += [("all retractions", count(totals.retractions))] * _has_percentiles(view.now)
    window = muted(f"tok/s, last {duration(view.controls.window_s)}" if width > 46 else "tok/s")
    heading = muted("p50    p99" if _has_percentiles(view.now) else "mean")
    if height < 8:  # the title has the columns' heading
        return Body(timeline.join(chart, service + rates[1:]), [window + text("    ") + heading])
    table = [*rates, justified([], heading, timeline.figures_width), *service]
    return Body(timeline.join(chart, [*table, [], *timeline.table(in_all)]), [window])


def _service(view: View[Snapshot], width: int) -> list[Line]:
    """What clients get: latencies, the queue, and the window's cache hits and retractions."""
    target, gains, load = view.now.target, view.gains, _load(view.now)
    first, between = load["ttft_ms"], load["tpot_ms"]
    if _has_percentiles(view.now):
        first, between = (
            f"{latency(times.p50_ms)} {latency(times.p99_ms):>6}"
            for times in (target.first_token, target.between_tokens)
        )
    hits = gains["cached_tokens"] / gains["prompt_tokens"] if gains["prompt_tokens"] else None
    retractions = gains["retractions"] if _has_percentiles(view.now) and gains["seconds"] else None
    retracted = labelled(" retracted", count(retractions), WARN + BOLD if retractions else BOLD)
    return [
        table_row(width, "1st token", first),
        table_row(width, "per token", between),
        justified(labelled("running", load["running"]), labelled("queued", load["queued"]), width),
        justified(labelled("cached", percent(hits)), retracted, width),
    ]


def _has_percentiles(now: Snapshot) -> bool:
    """Older recordings have means alone, and count neither prompt tokens nor retractions."""
    return now.target.ttft_ms is None or now.totals.prompt_tokens > 0


def speedup(view: View[Snapshot], width: int, height: int) -> Body:
    timeline = Timeline(view, width, height, has_figures=False)
    speedups = view.series("speedup", 2 * timeline.width)
    top = round_top(speedups, least=2)
    drawn = [
        ChartLine([1.0] * len(speedups), MUTED, dashed=True),
        ChartLine(speedups, GOOD),
        ChartLine([each if each and each < SLOWER_BELOW else None for each in speedups], WARN),
    ]
    plot = line_chart(drawn, top, timeline.rows, view.controls.ascii_only)
    return Body(timeline.scaled(plot, top, "{:g}×".format), [muted("estimated"), muted("╌ plain")])


def requests(view: View[Snapshot], width: int, height: int) -> Body:
    charts = (
        ("running", "running", count, ACCENT),
        ("queued", "queued", count, WARN),
        ("first token", "ttft_ms", latency, KIND_STYLES["serial"]),
        ("per token", "tpot_ms", latency, KIND_STYLES["serial"]),
    )
    lines: list[Line] = []
    for (label, name, show, style), rows in zip(charts, divide(height, [1] * 4), strict=True):
        peak, now = view.peak(name), labelled(label, _load(view.now)[name])
        lines.append(spread(now, muted(f"peak {show(peak)}"), width))
        lines += bars(view.series(name, width), peak or 1, rows - 1, style)
    used, room = view.now.target.kv_tokens, view.now.target.kv_capacity
    share = used / room if used is not None and room else None
    return Body(lines, [muted(f"KV {percent(share)} of {count(room)}")])


def time_spent(view: View[Snapshot], width: int, height: int) -> Body:
    """Where the target's time went in the window, and what has gone wrong on the link."""
    phases = [
        ("verify", view.gains["verify"], ACCENT),
        ("await drafts", view.gains["wait"], WARN),
        ("prefill", view.gains["prefill"], KIND_STYLES["serial"]),
    ]
    busy = sum(seconds for _, seconds, _ in phases)
    # A long pass is counted when it ends, so the phases can exceed the window.
    whole = max(busy, view.gains["seconds"] * (len(view.now.replicas) or 1))
    lines: list[Line] = []
    for label, seconds, style in [*phases, ("idle, other", whole - busy, MUTED)]:
        share = seconds / whole if whole else None
        bar = meter([(share, "■", style)], width - 18)
        lines.append(muted(label.ljust(13)) + bar + text(percent(share).rjust(5), BOLD))
    lines.append(muted("since the start ") + text("─" * (width - 16), FAINT))
    totals = view.now.totals
    for label, number in (
        ("missed replies", totals.missed_replies),
        ("stale replies", totals.stale_replies),
        ("breaker trips", totals.breaker_trips),
        ("resyncs", totals.resyncs),
        ("refused by a drafter", totals.refusals),
        ("bad frames", totals.bad_frames),
        *((f"plain: {why}", number) for why, number in totals.plain_requests.items()),
    ):
        lines.append(table_row(width, label, count(number), WARN + BOLD if number else MUTED))
    return Body(lines, [muted(f"last {duration(view.controls.window_s)}")])


def _load(now: Snapshot) -> dict[str, str]:
    target, is_old = now.target, old_rounds(now)
    return {
        "ttft_ms": latency(None if is_old else target.ttft_ms),
        "tpot_ms": latency(None if is_old else target.tpot_ms),
        "running": count(target.running),
        "queued": count(target.queued),
    }
