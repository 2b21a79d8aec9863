"""The settings that steer speculation."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

import msgspec

from spectre_runtime.errors import UsageError

__all__ = [
    "GAMMA_LIMIT",
    "MIN_GAMMA",
    "MODES",
    "ROUND_KINDS",
    "Compression",
    "Mode",
    "RoundKind",
    "Tuning",
]

Mode = Literal["auto", "hybrid", "ordinary", "parallel", "serial", "off"]
RoundKind = Literal["plain", "serial", "ordinary", "parallel"]
Compression = Literal["auto", "on", "off"]

MODES: tuple[Mode, ...] = get_args(Mode)
ROUND_KINDS: tuple[RoundKind, ...] = get_args(RoundKind)
MIN_GAMMA = 2
GAMMA_LIMIT = 16


class Tuning(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `spectre set` can change between two rounds."""

    mode: Mode = "auto"
    gamma: int = 4
    compression: Compression = "auto"
    compression_ratio: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.1
    branches: bool = True
    lookup: bool = True  # drafts from text already seen; never in modes `hybrid` and `off`

    @property
    def uses_lookup(self) -> bool:
        return self.lookup and self.mode not in ("hybrid", "off")

    def changed(self, changes: Mapping[str, object], max_gamma: int) -> "Tuning":
        """Apply `changes`, whose values may be text as typed, or refuse them all."""
        fields = msgspec.structs.asdict(self)
        for name, value in changes.items():
            if name not in fields:
                raise UsageError(f"There is no setting {name!r}. Use one of: {', '.join(fields)}.")
            if isinstance(value, str):
                value = value.strip().lower()
                if isinstance(fields[name], bool):
                    value = {"on": True, "off": False}.get(value, value)
            try:
                fields[name] = getattr(msgspec.convert({name: value}, Tuning, strict=False), name)
            except msgspec.ValidationError:
                raise UsageError(f"{name} cannot be {value!r}. Use {_ALLOWED[name]}.") from None
        if not MIN_GAMMA <= fields["gamma"] <= max_gamma:
            raise UsageError(
                f"gamma {fields['gamma']} is out of range. Use {MIN_GAMMA} to {max_gamma}, "
                f"or start with a larger --max-gamma (at most {GAMMA_LIMIT})."
            )
        return Tuning(**fields)


_ALLOWED = {
    "mode": f"one of {', '.join(MODES)}",
    "gamma": "a whole number",
    "compression": "auto, on or off",
    "compression_ratio": "a number above 0 and at most 1",
    "branches": "on or off",
    "lookup": "true or false",
}
