"""The settings that steer speculation."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

import msgspec

from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import SPECULATION, Setting, Share, convert

Mode = Literal["auto", "hybrid", "ordinary", "parallel", "serial", "off"]
RoundKind = Literal["plain", "serial", "ordinary", "parallel"]
Compression = Literal["auto", "on", "off"]

MODES: tuple[Mode, ...] = get_args(Mode)
ROUND_KINDS: tuple[RoundKind, ...] = get_args(RoundKind)
MIN_GAMMA = 2
GAMMA_LIMIT = 16


class Tuning(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `spectre set` can change between two rounds."""

    mode: Annotated[Mode, Setting(SPECULATION, "MODE", "How rounds are run")] = "auto"
    gamma: int = 4  # `up` declares it, since its default there depends on --max-gamma
    compression: Annotated[
        Compression, Setting(SPECULATION, "WHEN", "Shorten long prompts for the drafter")
    ] = "auto"
    compression_ratio: Annotated[
        Share, Setting(SPECULATION, "P", "The share of a prompt that compression keeps")
    ] = 0.1
    compression_keeps: Annotated[
        Literal["passages", "ends"],
        Setting(SPECULATION, "WHAT", "Passages that match the question, or the paper's two ends"),
    ] = "passages"
    branches: Annotated[bool, Setting(SPECULATION, None, "Also draft from runner-up tokens")] = True
    lookup: Annotated[
        bool,
        Setting(SPECULATION, None, "Also draft from text already seen, but not in hybrid or off"),
    ] = True
    head: bool = True  # whether the target's head drafts, if it has one

    @property
    def uses_lookup(self) -> bool:
        return self.lookup and self.mode not in ("hybrid", "off")

    def changed(self, changes: Mapping[str, object], max_gamma: int) -> "Tuning":
        """Apply `changes`, whose values may be text as typed, or refuse them all."""
        kinds = {field.name: field.type for field in msgspec.structs.fields(self)}
        if unknown := [name for name in changes if name not in kinds]:
            raise UsageError(f"There is no setting {unknown[0]!r}. Use one of: {', '.join(kinds)}.")
        values = {name: convert(value, kinds[name], name) for name, value in changes.items()}
        tuning = msgspec.structs.replace(self, **values)
        if not MIN_GAMMA <= tuning.gamma <= max_gamma:
            raise UsageError(
                f"gamma {tuning.gamma} is out of range. Use {MIN_GAMMA} to {max_gamma}, "
                f"or start with a larger --max-gamma (at most {GAMMA_LIMIT})."
            )
        return tuning
