"""What a benchmark will send: the dry run's report, and remarks before a real run."""

import json
import re
from collections.abc import Sequence

import msgspec

from spectre_cli.reports.drawing import print_table
from spectre_cli.reports.printing import plain_text, say, stderr
from spectre_runtime.measure.bench.preview import Example, Preview, TracePreview
from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.measure.datasets.data_file import PLAIN_LINES
from spectre_runtime.measure.datasets.trace import Trace
from spectre_runtime.measure.load import MAX_REQUESTS, Load
from spectre_runtime.measure.service import Percentiles

SHOWN_EXAMPLES = 5
SHOWN_CHARS = 200


def remark_on_dataset(dataset: Dataset) -> None:
    source = dataset.source
    if source.format == PLAIN_LINES and re.search(r"\.[ct]sv(\.gz)?$", dataset.name.lower()):
        say(f"{dataset.name}: found no header, so each line is one prompt.", to=stderr)
    if source.skipped:
        say(
            f"{dataset.name}: skipped {source.skipped} rows with no human turn or no text, "
            f"the first at {source.first_skipped}.",
            to=stderr,
        )


def remark_on_trace(trace: Trace, loads: Sequence[Load]) -> None:
    remarks = []
    if trace.skipped:
        remarks.append(f"skipped {trace.skipped} failed requests, with no input or no output.")
    if trace.goes_on and len(trace.requests) == MAX_REQUESTS:
        remarks.append(f"only the first {MAX_REQUESTS:,} requests are replayed.")
    seconds = trace.requests[-1].arrival_s / min(load.trace_speed or 1 for load in loads)
    if seconds > 600:
        remarks.append(
            f"a run takes {_duration(seconds)}. Shorten it with --trace-seconds or --trace-speed."
        )
    for remark in remarks:
        say(f"{trace.name}: {remark}", to=stderr)


def print_preview(preview: Preview, as_json: bool) -> None:
    if as_json:
        # Unlike msgspec, json can write the lone surrogates that some datasets hold.
        print(json.dumps(msgspec.to_builtins(preview), indent=2, default=str))
        return
    if preview.trace:
        _print_trace(preview, preview.trace)
    else:
        source = preview.source
        columns = f", from {', '.join(source.columns)}" if source.columns else ""
        say(f"{preview.dataset}: {source.prompts:,} prompts in {source.format}{columns}", "bold")
    if preview.categories:
        counts = ", ".join(f"{name} {count}" for name, count in preview.categories.items())
        say(plain_text(f"Categories sent: {counts}"))
    rows = [
        {"load": run.load.label, "prompts": str(run.load.requests), "requests": str(run.requests)}
        for run in preview.loads
    ]
    print_table(f"Each of {', '.join(preview.modes)} would run", rows, 1)
    if preview.examples:
        say("\nThe first prompts", "bold")
    for number, example in enumerate(preview.examples[:SHOWN_EXAMPLES], 1):
        _print_example(number, example)
    say("\nNothing was sent.")


def _print_trace(preview: Preview, trace: TracePreview) -> None:
    extent = f"{preview.prompts:,} requests over {_duration(trace.seconds)}"
    say(f"{trace.name}: a trace in {trace.format}, {extent}", "bold")
    say(f"Input tokens: {_lengths(trace.input_tokens)}")
    say(f"Output tokens: {_lengths(trace.output_tokens)}")
    if trace.shared_prefix:
        say(f"Input that repeats an earlier request's prefix: {trace.shared_prefix:.0%}")
    say(f"Prompts of these lengths are written with text from: {preview.dataset}")
    rows = [
        {"at": f"{arrival:.3f} s", "input": str(input_tokens), "output": str(output_tokens)}
        for arrival, input_tokens, output_tokens in trace.first[:SHOWN_EXAMPLES]
    ]
    print_table("The first requests", rows, 0)


def _print_example(number: int, example: Example) -> None:
    say(plain_text(f"{number}. {example.category or ''}").rstrip(), "dim")
    turns = [(message["role"], message.get("content")) for message in example.messages]
    for role, content in [*turns, *(("then", text) for text in example.follow_ups)]:
        text = str(content)
        more = f"... ({len(text):,} characters)" if len(text) > SHOWN_CHARS else ""
        say(f"   {role}: {plain_text(text[:SHOWN_CHARS])}{more}")


def _lengths(tokens: Percentiles | None) -> str:
    return f"mean {tokens.mean:.0f}, p50 {tokens.p50:.0f}, p99 {tokens.p99:.0f}" if tokens else "-"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"
