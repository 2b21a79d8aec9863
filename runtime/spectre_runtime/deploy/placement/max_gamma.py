"""The widest round of a target whose user chose none: the default, unless memory is short."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from spectre_runtime.deploy.placement.demand import Placement
from spectre_runtime.errors import SpectreError
from spectre_runtime.worker_spec import DEFAULT_MAX_GAMMA

NARROW_MAX_GAMMA = 8
KEPT_REQUEST_SHARE = 0.97  # of those that a recurrent target's narrowest plan runs
NARROWEST_MAX_GAMMA = 4  # for a recurrent target, whose scratch must hold one widest round
KEPT_KV_SHARE = 0.95  # of the KV that the narrow plan leaves for requests


class PlacedPair(NamedTuple):
    places: list[Placement]  # the target first
    max_gamma: int


def choose_max_gamma(
    place: Callable[[int], list[Placement]], gamma: int, is_recurrent: bool, has_head: bool
) -> PlacedPair:
    """`place` plans for a given widest round. `gamma` is a width that must stay allowed."""
    least = max(NARROWEST_MAX_GAMMA if is_recurrent else NARROW_MAX_GAMMA, gamma)
    narrow = PlacedPair(place(least), least)
    keeps_enough = _keeps_states if is_recurrent else partial(_keeps_kv, has_head=has_head)
    for max_gamma in (width for width in (DEFAULT_MAX_GAMMA, NARROW_MAX_GAMMA) if width > least):
        with suppress(SpectreError):  # the models fit only with narrower rounds
            wide = PlacedPair(place(max_gamma), max_gamma)
            same_gpus = [each.gpus for each in wide.places] == [each.gpus for each in narrow.places]
            if same_gpus and not wide.places[0].may_run_out and keeps_enough(wide, narrow):
                return wide
    return narrow


def _keeps_kv(wide: PlacedPair, narrow: PlacedPair, has_head: bool) -> bool:
    """Wider rounds must not shrink the prefill chunk or drop graphs either.

    With a head they must cost nothing, or SGLang's own line for that head would hold more.
    """
    left, had = wide.places[0].kv_tokens, narrow.places[0].kv_tokens
    same_flags = [p.arguments for p in wide.places] == [p.arguments for p in narrow.places]
    return same_flags and left >= (1 if has_head else KEPT_KV_SHARE) * had


def _keeps_states(wide: PlacedPair, narrow: PlacedPair) -> bool:
    left, had = wide.places[0], narrow.places[0]
    keeps_requests = (left.state_requests or 1) >= KEPT_REQUEST_SHARE * (had.state_requests or 1)
    return keeps_requests and left.kv_tokens >= KEPT_KV_SHARE * had.kv_tokens
