"""What clients saw: throughput and latency."""

from collections.abc import Sequence

import msgspec
import numpy as np

from spectre_runtime.measure.stream import Reply, every_turn

MAX_CHUNK_TOKENS = 4096  # a wrong count from a server must not fill the memory


class Percentiles(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float


class Service(msgspec.Struct, frozen=True, kw_only=True):
    seconds: float  # from the first request sent to the last one answered
    completed: int
    failed: int
    unfinished: int  # cut off when the run ended
    first_error: str | None
    prompt_tokens: int
    output_tokens: int
    tokens_per_s: float
    requests_per_s: float
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None  # of each request's mean time for a token after its first
    latency_ms: Percentiles | None
    itl_ms: Percentiles | None = None  # over all tokens; those of a chunk share its gap equally
    chunk_gap_ms: Percentiles | None = None  # the pauses that a reader of the stream sees


def percentiles(values: Sequence[float] | np.ndarray) -> Percentiles | None:
    if len(values) == 0:
        return None
    return Percentiles(float(np.mean(values)), *np.percentile(values, (50, 90, 99)).tolist())


def summarize(replies: Sequence[Reply], seconds: float) -> Service:
    replies = list(every_turn(replies))
    served = [reply for reply in replies if reply.error is None]
    errors = [reply.error for reply in replies if reply.error is not None]
    ttft, tpot, latency = [], [], []
    for reply in served:
        if reply.first_token is not None and reply.last_token is not None:
            ttft.append(1000 * (reply.first_token - reply.sent))
            if reply.tokens > 1:
                tpot.append(1000 * (reply.last_token - reply.first_token) / (reply.tokens - 1))
        if reply.ended is not None:
            latency.append(1000 * (reply.ended - reply.sent))
    output_tokens = sum(reply.tokens for reply in served)
    return Service(
        seconds=seconds,
        completed=len(latency),
        failed=len(errors),
        unfinished=len(served) - len(latency),
        first_error=errors[0] if errors else None,
        prompt_tokens=sum(reply.prompt_tokens or 0 for reply in served),
        output_tokens=output_tokens,
        tokens_per_s=output_tokens / seconds,
        requests_per_s=len(latency) / seconds,
        ttft_ms=percentiles(ttft),
        tpot_ms=percentiles(tpot),
        latency_ms=percentiles(latency),
        itl_ms=_pooled_ms([_token_gaps(reply) for reply in served]),
        chunk_gap_ms=_pooled_ms([np.diff(reply.chunk_times) for reply in served]),
    )


def _token_gaps(reply: Reply) -> np.ndarray:
    """Empty unless the server counted the tokens of every chunk."""
    if len(reply.chunk_counts) != len(reply.chunk_times):
        return np.empty(0)
    # Two chunks may report the same count, as when reasoning and content share a round.
    counts, firsts = np.unique(reply.chunk_counts, return_index=True)
    tokens = np.diff(counts).clip(max=MAX_CHUNK_TOKENS)
    return np.repeat(np.diff(np.asarray(reply.chunk_times)[firsts]) / tokens, tokens)


def _pooled_ms(seconds: list[np.ndarray]) -> Percentiles | None:
    return percentiles(1000 * np.concatenate(seconds)) if seconds else None
