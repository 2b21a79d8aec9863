"""A cell's figures for each category of prompt."""

from collections.abc import Sequence

import msgspec

from spectre_runtime.measure.service import Percentiles, summarize
from spectre_runtime.measure.stream import Reply, every_turn


class CategoryFigures(msgspec.Struct, kw_only=True):
    completed: int
    output_tokens: int
    # Categories share their batches, so this is one request's speed and not a throughput.
    request_tokens_per_s: float
    over_off: float | None = None
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None


def category_figures(replies: Sequence[Reply]) -> dict[str, CategoryFigures]:
    groups: dict[str, list[Reply]] = {}
    for reply in replies:
        if reply.category is not None and reply.completed:
            groups.setdefault(reply.category, []).append(reply)
    return {category: _figures(group) for category, group in sorted(groups.items())}


def _figures(replies: list[Reply]) -> CategoryFigures:
    seconds = sum(r.ended - r.sent for r in every_turn(replies) if r.ended and r.completed)
    service = summarize(replies, seconds)
    return CategoryFigures(
        completed=service.completed,
        output_tokens=service.output_tokens,
        request_tokens_per_s=service.tokens_per_s,
        ttft_ms=service.ttft_ms,
        tpot_ms=service.tpot_ms,
    )
