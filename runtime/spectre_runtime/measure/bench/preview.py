"""What a benchmark would send, worked out with no server."""

from collections import Counter

import msgspec

from spectre_runtime.measure.bench.plan import BenchPlan
from spectre_runtime.measure.dataset import FileSummary
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.datasets.trace import Trace
from spectre_runtime.measure.load import Load
from spectre_runtime.measure.result import RESULT_SCHEMA
from spectre_runtime.measure.service import Percentiles, percentiles

MAX_EXAMPLES = 20


class Example(msgspec.Struct, frozen=True):
    messages: Prompt
    follow_ups: tuple[str, ...]
    category: str | None


class LoadPreview(msgspec.Struct, frozen=True):
    load: Load
    requests: int  # in one run, with each turn of a conversation


class TracePreview(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    format: str
    seconds: float  # from the first arrival to the last, at the trace's own speed
    skipped: int
    input_tokens: Percentiles | None
    output_tokens: Percentiles | None
    shared_prefix: float
    first: list[tuple[float, int, int]]  # arrival in seconds, input tokens, output tokens


class Preview(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = RESULT_SCHEMA
    dataset: str
    source: FileSummary
    prompts: int
    modes: list[str]
    loads: list[LoadPreview]
    categories: dict[str, int]  # of the prompts in the largest run
    examples: list[Example]
    trace: TracePreview | None


def preview(plan: BenchPlan, count_is_given: bool) -> Preview:
    """Unless the user gave their count, `prompts` counts the whole file's."""
    dataset, trace = plan.dataset, plan.trace
    kept = trace.requests if trace else dataset.conversations
    sent = [] if trace else dataset.take(range(max(load.requests for load in plan.loads)))
    later_turns = [len(conversation.follow_ups) for conversation in sent]
    return Preview(
        dataset=dataset.name,
        source=dataset.source,
        prompts=len(kept) if trace or count_is_given else dataset.source.prompts,
        modes=list(plan.variants),
        loads=[
            LoadPreview(load, load.requests + sum(later_turns[: load.requests]))
            for load in plan.loads
        ],
        categories=Counter(each.category for each in kept if each.category),
        examples=[Example(*each[:3]) for each in sent[: min(len(kept), MAX_EXAMPLES)]],
        trace=_trace_preview(trace, plan.generation.max_tokens) if trace else None,
    )


def _trace_preview(trace: Trace, max_tokens: int) -> TracePreview:
    rows = [(r.arrival_s, r.input_tokens, min(r.output_tokens, max_tokens)) for r in trace.requests]
    times, inputs, outputs = zip(*rows, strict=True)
    return TracePreview(
        name=trace.name,
        format=trace.format,
        seconds=times[-1],
        skipped=trace.skipped,
        input_tokens=percentiles(inputs),
        output_tokens=percentiles(outputs),
        shared_prefix=trace.shared_prefix(),
        first=rows[:MAX_EXAMPLES],
    )
