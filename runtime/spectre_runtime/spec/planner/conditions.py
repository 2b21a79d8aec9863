"""Builds the planner's `Conditions`, for live rounds and for a profile's predictions alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre_runtime.spec.planner.forecast import Conditions

# A catch-up counts twice, since it is lost if speculation then turns out not to pay.
_CATCH_UP_WEIGHT = 2


class PrefillLoad(NamedTuple):
    """Tokens of a batch's requests in all, after compression."""

    requests: int
    prompts: float
    answers: float
    backlog: float = 0.0  # that the drafter has yet to prefill
    remaining: float = 0.0  # of the answers


class DrafterCosts(NamedTuple):
    """In seconds."""

    step: Callable[[int], float]  # by the sequences in it
    link: float  # that a wait takes beyond its steps
    prefill: Callable[[float], float]  # by tokens
    shares_device: bool
    serial_link: float | None = None  # `link` in serial rounds, if express ones make it differ


def build_conditions(
    *,
    batch: int,
    speculating: int,
    agreement: float,
    doubt: float,
    verify: Callable[[float], float],
    pass_sizes: Sequence[int],
    drafter: DrafterCosts,
    load: Callable[[], PrefillLoad],
) -> Conditions:
    """`load` is called only where the target loses the drafter's prefill time."""
    return Conditions(
        batch=batch,
        speculating=speculating,
        agreement=agreement,
        verify=verify,
        draft_step=drafter.step,
        link=drafter.link,
        serial_link=drafter.serial_link,
        shared_device=drafter.shares_device,
        pass_sizes=pass_sizes,
        doubt=doubt,
        reading=_prefill_per_token(load(), drafter.prefill) if drafter.shares_device else 0.0,
    )


def _prefill_per_token(load: PrefillLoad, seconds: Callable[[float], float]) -> float:
    """Averaged over whole requests, since new ones keep coming.

    After plain rounds it may be far more: the drafter must catch up on every request, and has only
    the rest of their answers to earn that back.
    """
    arrivals = load.requests * seconds(load.prompts / load.requests)
    catch_up = _CATCH_UP_WEIGHT * seconds(load.backlog) / max(1, load.remaining)
    return max(arrivals / max(1, load.answers), catch_up)
