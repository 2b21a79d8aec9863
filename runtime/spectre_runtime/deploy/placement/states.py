"""The pool of a recurrent model's states, which limits how many requests it runs at once.

A request needs several slots: its own, and those that hand its state to the prefix cache. A target
also stores a state for each token of a round, and a drafter keeps checkpoints to roll back to.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from spectre_runtime.deploy.placement.footprint import Footprint
from spectre_runtime.errors import UsageError

MOST_REQUESTS = 256
TOKENS_PER_REQUEST = 8192  # of KV, which the states of one more request must leave for each
CHECKPOINT_SLOTS = 8  # a drafter's, for each request that it drafts for
LEAST_NATIVE_REQUESTS = 4  # a drafter's own, which are otherwise as many as it drafts for

_REQUESTS, _SLOTS = "--max-running-requests", "--max-mamba-cache-size"


def most_requests(fits: Callable[[int], bool], limit: int) -> int:
    """The most that fit, up to `limit`, or 1 if none do."""
    return max(1, bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count)))


def with_states(model: Footprint, requests: int, private: bool = False) -> Footprint:
    """With a pool for this many requests, or for what the user's flags say."""
    if not model.state_bytes:
        return model
    each = slots_per_request(model)
    asked_requests, asked_slots = model.flags.number(_REQUESTS), model.flags.number(_SLOTS)
    if asked_slots is not None and asked_slots < each:
        raise UsageError(
            f"{_SLOTS} {asked_slots} is too few for {model.name}, which needs {each} state slots "
            "for each request. Raise it, or drop it."
        )
    if model.verify_widths:
        rows = requests = max(min(requests, asked_requests or requests), 1)
        slots = requests * each
    else:  # drafts may hold half of its request table, and its own requests have the rest
        requests = max(min(requests, (asked_requests or 2 * requests) // 2), 1)
        native = max(0 if private else requests, LEAST_NATIVE_REQUESTS)
        rows, slots = native + requests, native * each + requests * CHECKPOINT_SLOTS
    if asked_slots:
        rows = slots = asked_slots
        requests = max(asked_slots // 2 // CHECKPOINT_SLOTS, 1)
    running = min(asked_requests or rows, slots // each)  # as SGLang lowers it
    scratch = (running + 1) * max(model.verify_widths, default=0)
    told = [] if asked_requests else [_REQUESTS, str(running)]
    told += [] if asked_slots else [_SLOTS, str(slots)]
    return replace(
        model.told(*told),
        state_pool_bytes=(slots + 1 + scratch) * model.state_bytes,  # each has a slot for padding
        requests=running if model.verify_widths else requests,
        is_limited_by_flags=bool(asked_slots) or running == asked_requests,
    )


def slots_per_request(model: Footprint) -> int:
    """As SGLang 0.5.23 counts them."""
    flags = model.flags
    if flags.has("--disable-radix-cache"):
        return 1
    strategy = flags.text("--mamba-radix-cache-strategy") or "auto"
    wants_snapshots = model.overlap or (flags.number("--page-size") or 1) > 1
    has_snapshots = wants_snapshots and flags.text("--linear-attn-backend") in (None, "triton")
    if strategy == "no_buffer" or (strategy == "auto" and not has_snapshots):
        return 3
    return 5 if model.overlap and strategy != "extra_buffer_lazy" else 4


def state_caution(model: Footprint) -> str | None:
    asked = model.flags.number(_REQUESTS)
    if not (model.verify_widths and model.requests and asked and model.requests < asked):
        return None
    return (
        f"{model.name} has room for the recurrent states of {model.requests} requests, not "
        f"{asked}. For more, lower --max-gamma, pass on --mamba-ssm-dtype bfloat16, or add memory."
    )
