"""What a benchmark will send: the dry run's report, and remarks before a real run."""

import json
import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from spectre_cli.reports.drawing import print_table
from spectre_cli.reports.figures import duration
from spectre_cli.reports.printing import plain_text, say, stderr
from spectre_runtime.measure.bench.plan import BenchPlan
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.datasets.data_file import PLAIN_LINES
from spectre_runtime.measure.datasets.rows import Fields
from spectre_runtime.measure.datasets.trace import Trace
from spectre_runtime.measure.load import MAX_REQUESTS, Load
from spectre_runtime.measure.result import RESULT_SCHEMA
from spectre_runtime.measure.service import percentiles

JSON_EXAMPLES = 20
SHOWN_EXAMPLES = 5
SHOWN_CHARS = 200


def remark_on_dataset(dataset: Dataset) -> None:
    name, source = dataset.name, dataset.source
    if source.format == PLAIN_LINES and re.search(r"\.[ct]sv(\.gz)?$", name.lower()):
        say(f"{name}: found no header, so each line is one prompt.", to=stderr)
    if source.skipped:
        skipped = f"skipped {source.skipped} rows with no human turn or no text"
        say(f"{name}: {skipped}, the first at {source.first_skipped}.", to=stderr)


def remark_on_trace(trace: Trace, loads: Sequence[Load]) -> None:
    name = trace.name
    if trace.skipped:
        say(f"{name}: skipped {trace.skipped} failed requests, with no input or output.", to=stderr)
    if trace.goes_on and len(trace.requests) == MAX_REQUESTS:
        say(f"{name}: only the first {MAX_REQUESTS:,} requests are replayed.", to=stderr)
    seconds = trace.requests[-1].arrival_s / min(load.trace_speed or 1 for load in loads)
    if seconds > 600:
        remedy = "Shorten it with --trace-seconds or --trace-speed"
        say(f"{name}: a run takes {duration(seconds)}. {remedy}.", to=stderr)


def print_dry_run(plan: BenchPlan, count_is_given: bool, as_json: bool) -> None:
    """Unless the user gave their count, `prompts` counts the whole file's."""
    dataset, trace, source = plan.dataset, plan.trace, plan.dataset.source
    kept = trace.requests if trace else dataset.conversations
    first = [] if trace else dataset.conversations[:JSON_EXAMPLES]
    report: Fields = {
        "schema": RESULT_SCHEMA,
        "dataset": dataset.name,
        "source": source,
        "prompts": len(kept) if trace or count_is_given else source.prompts,
        "modes": list(plan.variants),
        "loads": [{"load": load, "requests": _requests(plan, load)} for load in plan.loads],
        "categories": Counter(each.category for each in kept if each.category),
        "examples": [
            {"messages": c.prompt, "follow_ups": c.follow_ups, "category": c.category}
            for c in first
        ],
        "trace": _trace_report(trace, plan.generation.max_tokens) if trace else None,
    }
    if as_json:
        # Unlike msgspec, json can write the lone surrogates that some datasets hold.
        print(json.dumps(msgspec.to_builtins(report), indent=2, default=str))
        return
    if trace:
        _print_trace(report["trace"], len(kept), dataset.name)
    else:
        columns = f", from {', '.join(source.columns)}" if source.columns else ""
        say(f"{dataset.name}: {source.prompts:,} prompts in {source.format}{columns}", "bold")
    if counts := ", ".join(f"{name} {count}" for name, count in report["categories"].items()):
        say(plain_text(f"Categories sent: {counts}"))
    rows = [
        {"load": load.label, "prompts": str(load.requests), "requests": str(_requests(plan, load))}
        for load in plan.loads
    ]
    print_table(f"Each of {', '.join(plan.variants)} would run", rows, 1)
    if first:
        say("\nThe first prompts", "bold")
    for number, example in enumerate(first[:SHOWN_EXAMPLES], 1):
        say(plain_text(f"{number}. {example.category or ''}").rstrip(), "dim")
        turns = [(message["role"], str(message.get("content"))) for message in example.prompt]
        for role, text in [*turns, *(("then", text) for text in example.follow_ups)]:
            more = f"... ({len(text):,} characters)" if len(text) > SHOWN_CHARS else ""
            say(f"   {role}: {plain_text(text[:SHOWN_CHARS])}{more}")
    say("\nNothing was sent.")


def _requests(plan: BenchPlan, load: Load) -> int:
    """In one run, with each turn of a conversation."""
    conversations = [] if plan.trace else plan.dataset.take(range(load.requests))
    return load.requests + sum(len(each.follow_ups) for each in conversations)


def _trace_report(trace: Trace, max_tokens: int) -> Fields:
    rows = [(r.arrival_s, r.input_tokens, min(r.output_tokens, max_tokens)) for r in trace.requests]
    times, inputs, outputs = zip(*rows, strict=True)
    return {
        "name": trace.name,
        "format": trace.format,
        "seconds": times[-1],
        "skipped": trace.skipped,
        "input_tokens": percentiles(inputs),
        "output_tokens": percentiles(outputs),
        "shared_prefix": trace.shared_prefix(),
        "first": rows[:JSON_EXAMPLES],
    }


def _print_trace(trace: Fields, requests: int, dataset: str) -> None:
    extent = f"{requests:,} requests over {duration(trace['seconds'])}"
    say(f"{trace['name']}: a trace in {trace['format']}, {extent}", "bold")
    for side, tokens in (("Input", trace["input_tokens"]), ("Output", trace["output_tokens"])):
        say(f"{side} tokens: mean {tokens.mean:.0f}, p50 {tokens.p50:.0f}, p99 {tokens.p99:.0f}")
    if share := trace["shared_prefix"]:
        say(f"Input that repeats an earlier request's prefix: {share:.0%}")
    say(f"Prompts of these lengths are written with text from: {dataset}")
    rows = [
        {"at": f"{arrival:.3f} s", "input": str(input_tokens), "output": str(output_tokens)}
        for arrival, input_tokens, output_tokens in trace["first"][:SHOWN_EXAMPLES]
    ]
    print_table("The first requests", rows, 0)
