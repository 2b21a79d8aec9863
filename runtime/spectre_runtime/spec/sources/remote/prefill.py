"""How much a drafter on the target's device would have to prefill for the running requests."""

from collections.abc import Sequence

from spectre_runtime.link.protocol.compression import hidden_span
from spectre_runtime.link.protocol.request import Request
from spectre_runtime.spec.planner.conditions import PrefillLoad
from spectre_runtime.tuning import Tuning

_USUAL_ANSWER = 256  # tokens; most end long before their limit


def prefill_load(requests: Sequence[Request], tuning: Tuning, capacity: int) -> PrefillLoad:
    """`capacity` is the most tokens of one request that a drafter can hold."""
    prompts = answers = backlog = remaining = 0
    for request in requests:
        compressed = _num_compressed(request, tuning, capacity)
        prompts += max(0, request.prompt_len - compressed)
        answers += min(request.max_len - request.prompt_len, _USUAL_ANSWER)
        backlog += len(request.tokens) - (request.synced_len or compressed)
        # An answer that has run long is likely to run as long again.
        likely = max(_USUAL_ANSWER, len(request.tokens) - request.prompt_len)
        remaining += min(request.max_len - len(request.tokens), likely)
    return PrefillLoad(len(requests), prompts, answers, backlog, remaining)


def _num_compressed(request: Request, tuning: Tuning, capacity: int) -> int:
    if request.synced_len:
        return len(request.compressed_span)
    length = len(request.tokens)
    span = hidden_span(tuning, request.prompt_len, length, capacity, drafter_is_critical=True)
    return length if span is None else len(span)
