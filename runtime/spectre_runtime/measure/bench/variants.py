"""Live settings to compare, written as `ordinary:3` or `auto:lookup=false`."""

from dataclasses import dataclass

from spectre_runtime.errors import UsageError
from spectre_runtime.telemetry.snapshot import Speculation
from spectre_runtime.tuning import GAMMA_LIMIT, Tuning


@dataclass(frozen=True)
class Variant:
    label: str
    changes: dict[str, str]

    def tuning(self, base: Tuning, speculation: Speculation) -> Tuning:
        """Settings that the variant does not name keep the deployment's own values."""
        tuning = base.changed(self.changes, speculation.max_gamma or GAMMA_LIMIT)
        if "gamma" in self.changes:
            check_width(tuning.gamma, speculation)
        return tuning


def parse_variant(text: str) -> Variant:
    mode, *settings = parts = [part.strip() for part in text.lower().split(":")]
    changes = {"mode": mode}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if equals:
            changes[name.strip().replace("-", "_")] = value
        else:
            changes["gamma"] = setting
    Tuning().changed(changes, GAMMA_LIMIT)
    if mode == "auto" and "gamma" in changes:
        raise UsageError(f"{text!r}: auto chooses its own γ. Use a fixed mode, as in parallel:3.")
    return Variant(":".join(parts), changes)


def check_width(gamma: int, speculation: Speculation) -> None:
    if speculation.widths and gamma not in speculation.widths:
        offered = ", ".join(str(width) for width in speculation.widths if width > 1)
        raise UsageError(f"This deployment cannot verify γ = {gamma}. Use one of {offered}.")
