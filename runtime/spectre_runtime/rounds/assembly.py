"""Puts a conductor together, for the engine and for simulations alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre_runtime.control.breaker import Breaker
from spectre_runtime.protocol.messages import Device
from spectre_runtime.protocol.pace import Pace
from spectre_runtime.protocol.target_end import TargetEnd
from spectre_runtime.rounds.conductor import Conductor
from spectre_runtime.rounds.drafters import Drafters, Link
from spectre_runtime.rounds.outlook import Outlook
from spectre_runtime.rounds.tally import Tally
from spectre_runtime.telemetry.measurements import Costs
from spectre_runtime.worker_spec import TargetSpec


@dataclass(frozen=True)
class Verifier:
    """What the target's model and attention backend can do."""

    device: Device
    vocabulary: int
    widths: Sequence[int]
    ragged: bool
    costs: Costs
    graphs: bool = False
    fallbacks: Sequence[str] = ()  # fast paths that failed their start-up check


def build_conductor(
    spec: TargetSpec, verifier: Verifier, link: Link, wall_clock: Callable[[], float]
) -> Conductor:
    tally = Tally(wall_clock)
    step_seconds = {size: ms / 1e3 for size, ms in verifier.costs.draft_ms.items()}
    ends = [
        TargetEnd(
            "drafter" if index == 0 else f"drafter-{index + 1}",
            spec.tokenizer_fingerprint,
            verifier.vocabulary,
            Breaker(spec.breaker_misses, spec.breaker_rounds),
            Pace(step_seconds),
            tally,
        )
        for index in range(len(spec.draft_endpoints))
    ]
    drafters = Drafters(ends, link, verifier.device, tally)
    outlook = Outlook(verifier.widths, verifier.ragged, verifier.costs, drafters, tally)
    tally.graphs, tally.fallbacks = verifier.graphs, list(verifier.fallbacks)
    return Conductor(spec.tuning, drafters, outlook, tally)
