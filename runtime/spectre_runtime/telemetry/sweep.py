"""One measured point of `spectre profile`'s sweep."""

import msgspec


class SweepPoint(msgspec.Struct, frozen=True, kw_only=True):
    context: int
    batch: int
    gamma: int  # 1 for plain rounds
    t_target_ms: float
