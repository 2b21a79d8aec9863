"""Costs that one start measures and a later start may reuse."""

import msgspec


class Costs(msgspec.Struct, frozen=True, kw_only=True):
    verify_ms: dict[int, float]  # by tokens in the pass, at a short context
    draft_ms: dict[int, float] = {}  # one draft step, by sequences in it
    agreement: float | None = None  # how often a draft is accepted, given those before it
