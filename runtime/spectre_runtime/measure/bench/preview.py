"""What a benchmark would send, worked out with no server."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from spectre_runtime.measure.dataset import Dataset, Source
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
    shared_prefix: float  # the share of input tokens that an earlier request has sent
    first: list[tuple[float, int, int]]  # arrival in seconds, input tokens, output tokens


class Preview(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = RESULT_SCHEMA
    dataset: str
    source: Source | None
    prompts: int
    modes: list[str]
    loads: list[LoadPreview]
    categories: dict[str, int]  # of the prompts in the largest run
    examples: list[Example]
    trace: TracePreview | None = None


def preview_dataset(
    dataset: Dataset, modes: list[str], loads: Sequence[Load], prompts: int
) -> Preview:
    sent = [dataset.conversation(n) for n in range(max(load.requests for load in loads))]
    distinct = sent[: len(dataset.prompts)]
    return Preview(
        dataset=dataset.name,
        source=dataset.source,
        prompts=prompts,
        modes=modes,
        loads=[
            LoadPreview(load, sum(1 + len(each.follow_ups) for each in sent[: load.requests]))
            for load in loads
        ],
        categories=Counter(each.category for each in distinct if each.category),
        examples=[Example(c.prompt, c.follow_ups, c.category) for c in distinct[:MAX_EXAMPLES]],
    )


def preview_trace(
    trace: Trace, dataset: Dataset, modes: list[str], loads: Sequence[Load], max_tokens: int
) -> Preview:
    requests = [r._replace(output_tokens=min(r.output_tokens, max_tokens)) for r in trace.requests]
    return Preview(
        dataset=dataset.name,
        source=dataset.source,
        prompts=len(requests),
        modes=modes,
        loads=[LoadPreview(load, load.requests) for load in loads],
        categories=Counter(request.category for request in requests if request.category),
        examples=[],
        trace=TracePreview(
            name=trace.name,
            format=trace.format,
            seconds=requests[-1].arrival_s,
            skipped=trace.skipped,
            input_tokens=percentiles([request.input_tokens for request in requests]),
            output_tokens=percentiles([request.output_tokens for request in requests]),
            shared_prefix=_shared_prefix(trace),
            first=[(r.arrival_s, r.input_tokens, r.output_tokens) for r in requests[:MAX_EXAMPLES]],
        ),
    )


def _shared_prefix(trace: Trace) -> float:
    seen: set[int] = set()
    shared = 0
    for request in trace.requests:
        known = next(
            (n for n, b in enumerate(request.blocks) if b not in seen), len(request.blocks)
        )
        shared += min(request.input_tokens, known * trace.block_tokens)
        seen.update(request.blocks)
    return shared / sum(request.input_tokens for request in trace.requests)
