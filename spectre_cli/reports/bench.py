"""A benchmark's result as tables and a plot."""

from spectre_cli.reports.drawing import print_bars, print_table
from spectre_cli.reports.figures import UNKNOWN, figure, milliseconds
from spectre_cli.reports.printing import say
from spectre_runtime.measure.bench.answers import Answers, Difference
from spectre_runtime.measure.bench.cells import Cell, Revenue
from spectre_runtime.measure.bench.plan import BenchResult
from spectre_runtime.measure.rounds import RoundFigures
from spectre_runtime.measure.service import Percentiles, Service
from spectre_runtime.telemetry.snapshot import SourceTotals

MAX_DIFFERENCES = 5  # listed for each cell; the JSON has them all


def print_bench(result: BenchResult) -> None:
    cells = result.cells
    say(result.heading, "bold")
    prompts = f"Trace: {result.trace}, with text from" if result.trace else "Prompts:"
    say(
        f"{prompts} {result.dataset}. Up to {result.max_tokens} new tokens, "
        f"temperature {result.temperature:g}."
    )
    if result.native_capacity_qps:
        say(f"The drafter's own capacity: {result.native_capacity_qps:.3g} requests a second.")
    drafted = [(c, c.speculation) for c in cells if c.speculation and c.speculation.drafted]
    sources = list({name: None for _, figures in drafted for name in figures.sources})
    tables = {
        "Throughput, end to end": [(c, _throughput(c)) for c in cells],
        "Latency in ms, as p50/p90/p99": [(c, _latency(c.service)) for c in cells],
        "Streaming in ms, as p50/p90/p99": [(c, _streaming(c)) for c in cells],
        "KV memory": [(c, _memory(c)) for c in cells if c.retractions is not None],
        "Rounds, times in ms": [(c, _rounds(c.speculation)) for c in cells if c.speculation],
        "Drafts by source": [(c, _sources(figures, sources)) for c, figures in drafted if sources],
        "The drafter's own service": [(c, _native(c.native)) for c in cells if c.native],
        "Revenue in an hour": [(c, _revenue(c.revenue)) for c in cells if c.revenue],
    }
    for title, rows in tables.items():
        print_table(title, [{"load": _load(c), "mode": c.variant} | row for c, row in rows], 2)
    if len({name for cell in cells for name in cell.categories}) > 1:
        print_table("By category: one request's speed, and p50 in ms", _categories(cells), 3)
    print_bars("Tokens a second", [(_load(c), c.variant, c.tokens_per_s) for c in cells])
    _print_remarks(result)


def _load(cell: Cell) -> str:
    return cell.load.label + (f", native {cell.native_qps:.3g}/s" if cell.native_qps else "")


def _throughput(cell: Cell) -> dict[str, str]:
    return {
        "tokens/s": figure(cell.tokens_per_s),
        "spread": figure(cell.spread, ".1%"),
        "over off": figure(cell.over_off, unit="×"),
        "over idle drafter": figure(cell.over_idle_drafter, ".3f", "×"),
        "tokens/round": figure(cell.speculation.tokens_per_round if cell.speculation else None),
        "answers": _answers(cell.answers),
        "failed": str(cell.service.failed or UNKNOWN),
    }


def _answers(answers: Answers | None) -> str:
    if answers is None:
        return UNKNOWN
    excused = sum(difference.excused for difference in answers.differences)
    differ = len(answers.differences) - excused
    counts = {"equal": answers.equal, "excused": excused, "differ": differ}
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or UNKNOWN


def _latency(service: Service) -> dict[str, str]:
    return {
        "first token": _percentiles(service.ttft_ms),
        "each token": _percentiles(service.tpot_ms),
        "request": _percentiles(service.latency_ms),
    }


def _streaming(cell: Cell) -> dict[str, str]:
    return {
        "inter-token": _percentiles(cell.service.itl_ms),
        "between chunks": _percentiles(cell.service.chunk_gap_ms),
    }


def _memory(cell: Cell) -> dict[str, str]:
    return {
        "prefix cache hits": figure(cell.cache_hit_rate, ".0%"),
        "retractions": figure(cell.retractions, ","),
    }


def _categories(cells: list[Cell]) -> list[dict[str, str]]:
    rows = [
        {
            "category": name,
            "load": _load(cell),
            "mode": cell.variant,
            "requests": str(figures.completed),
            "tokens/s": figure(figures.request_tokens_per_s),
            "over off": figure(figures.over_off, unit="×"),
            "first token": milliseconds(figures.ttft_ms.p50 if figures.ttft_ms else None),
            "each token": milliseconds(figures.tpot_ms.p50 if figures.tpot_ms else None),
        }
        for cell in cells
        for name, figures in cell.categories.items()
    ]
    return sorted(rows, key=lambda row: row["category"])


def _percentiles(times: Percentiles | None) -> str:
    return "/".join(map(milliseconds, (times.p50, times.p90, times.p99))) if times else UNKNOWN


def _rounds(figures: RoundFigures) -> dict[str, str]:
    return {
        "T_D": milliseconds(figures.t_draft_ms),
        "T_T": milliseconds(figures.t_target_ms),
        "wait": milliseconds(figures.wait_ms or None),
        "L": figure(figures.accept_length),
        "r": figure(figures.rollback_ratio),
        "branch hits": figure(figures.branch_hit_rate or None, ".0%"),
        "draft prefill": milliseconds(figures.draft_prefill_ms),
        **{kind: str(count or UNKNOWN) for kind, count in figures.rounds.items()},
    }


def _sources(figures: RoundFigures, names: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for name in names:
        source = figures.sources.get(name, SourceTotals())
        share = source.accepted / figures.tokens if source.drafted and figures.tokens else None
        accepted = f"{source.accepted} of {source.drafted}" if source.drafted else UNKNOWN
        row |= {f"{name}: accepted": accepted, f"{name}: of output": figure(share, ".0%")}
    return row | {"lookup-only rounds": str(figures.lookup_rounds or UNKNOWN)}


def _native(service: Service) -> dict[str, str]:
    return {
        "tokens/s": figure(service.tokens_per_s),
        "done": str(service.completed),
        "cut off": str(service.unfinished),
        "failed": str(service.failed or UNKNOWN),
        **_latency(service),
    }


def _revenue(revenue: Revenue) -> dict[str, str]:
    return {
        "target": figure(revenue.target, ".4g"),
        "drafter": figure(revenue.drafter, ".4g"),
        "for each device": figure(revenue.per_device, ".4g"),
        "over off": figure(revenue.over_off, unit="×"),
    }


def _print_remarks(result: BenchResult) -> None:
    remarks = [(note, "yellow") for note in result.notes]
    for cell in result.cells:
        where = f"{cell.variant}, {_load(cell)}"
        for whose, service in (("", cell.service), ("native ", cell.native)):
            if service and service.failed:
                failure = f"{service.failed} {whose}requests failed. First: {service.first_error}"
                remarks.append((f"{where}: {failure}", "red"))
        for difference in sorted(cell.own_differences, key=lambda d: d.excused)[:MAX_DIFFERENCES]:
            style = "dim" if difference.excused else "red"
            remarks.append((f"{where}: {_describe(difference)}", style))
    if not result.complete:
        remarks.append(("The benchmark was cut short. Only finished runs are shown.", "yellow"))
    if remarks:
        say()
    for remark, style in remarks:
        say(remark, style)


def _describe(difference: Difference) -> str:
    place = "in its text" if difference.position is None else f"at token {difference.position}"
    turn = f", in turn {difference.chat_turn + 1}," if difference.chat_turn else ""
    what = f"answer {difference.request}{turn} differs from off {place}"
    if difference.logit_gap is None:
        return f"{what}; not excused, as no tie could be shown."
    verdict = "excused as a near tie" if difference.excused else "not excused"
    return f"{what}; {verdict} (gap {difference.logit_gap:.4f}, limit {difference.tolerance:g})."
