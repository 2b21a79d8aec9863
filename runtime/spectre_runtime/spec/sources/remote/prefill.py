"""How much a drafter on the target's device would have to prefill for the running requests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.tuning import Tuning

_USUAL_ANSWER = 256  # tokens; most end long before their limit
# A catch-up counts twice, since it is lost if speculation then turns out not to pay.
_CATCH_UP_WEIGHT = 2


class PrefillLoad(NamedTuple):
    """Tokens of a batch's requests in all, after compression."""

    requests: int
    prompts: float
    answers: float
    backlog: float = 0.0  # that the drafter has yet to prefill
    remaining: float = 0.0  # of the answers


def prefill_s_per_token(load: PrefillLoad, seconds: Callable[[float], float]) -> float:
    """For each token of the answers, averaged over whole requests, since new ones keep coming.

    After plain rounds it may be far more: the drafter must catch up on every request, and has only
    the rest of their answers to earn that back.
    """
    arrivals = load.requests * seconds(load.prompts / load.requests)
    catch_up = _CATCH_UP_WEIGHT * seconds(load.backlog) / max(1, load.remaining)
    return max(arrivals / max(1, load.answers), catch_up)


def prefill_load(requests: Sequence[RemoteRequest], tuning: Tuning, capacity: int) -> PrefillLoad:
    """`capacity` is the most tokens of one request that a drafter can hold."""
    prompts = answers = backlog = remaining = 0
    for request in requests:
        compressed = request.planned_hidden(tuning, capacity)
        prompts += max(0, request.prompt_len - compressed)
        answers += min(request.max_len - request.prompt_len, _USUAL_ANSWER)
        held = 0 if request.must_switch else request.synced_len
        backlog += len(request.tokens) - (held or compressed)
        remaining += likely_remaining(request)
    return PrefillLoad(len(requests), prompts, answers, backlog, remaining)


def likely_remaining(request: RemoteRequest) -> int:
    """Tokens still to come. An answer that has run long is likely to run as long again."""
    likely = max(_USUAL_ANSWER, len(request.tokens) - request.prompt_len)
    return min(request.max_len - len(request.tokens), likely)
