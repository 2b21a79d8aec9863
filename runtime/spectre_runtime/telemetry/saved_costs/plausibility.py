"""Whether timings can be true. Those from a busy machine or a damaged file often cannot."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from msgspec.structs import replace

from spectre_runtime.estimators.costs import Curve
from spectre_runtime.telemetry.saved_costs.measurements import Costs, SweepPoint

SHORTEST_MS, LONGEST_MS = 0.01, 600_000.0
LARGEST_SIZE = 2**20
NOISE = 2.0  # less work may seem to take this many times longer than more work
STEEPEST = 3.0  # and n times the work, this many times n as long: kernels cost in stairs
LARGEST_SMOOTH_SIZE = 8  # above it a pass may lose its graph, and cost many times more
CORRECTABLE = 4.0  # live rounds lower the planner's start-up costs by this factor at most


class Contradiction(NamedTuple):
    slow: SweepPoint  # the suspect one, since a disturbance can only slow a pass
    text: str


def fault_in_costs(costs: Costs) -> str | None:
    if not costs.verify_ms:
        return "no pass was timed"
    for size, ms in (*costs.verify_ms.items(), *costs.draft_ms.items()):
        if not (1 <= size <= LARGEST_SIZE and SHORTEST_MS <= ms <= LONGEST_MS):
            return f"a pass of size {size} cannot take {ms:g} ms"
    if costs.agreement is not None and not 0 <= costs.agreement <= 1:
        return f"drafts cannot be accepted at a rate of {costs.agreement:g}"
    slowest = (0, 0.0)
    for size, ms in sorted(costs.verify_ms.items()):
        if slowest[1] > NOISE * ms:
            return _two_passes(slowest, (size, ms))
        if slowest[0] and size <= LARGEST_SMOOTH_SIZE and _too_steep(*slowest, size, ms):
            return _two_passes(slowest, (size, ms))
        slowest = max(slowest, (size, ms), key=lambda timing: timing[1])
    return None


def disagreement_with_rounds(costs: Costs, tokens: float, t_target_ms: float) -> str | None:
    """Start-up's timing against live rounds that verified at least so many tokens."""
    timed_ms = Curve(costs.verify_ms)(min(tokens, max(costs.verify_ms)))
    if 0 < CORRECTABLE * t_target_ms < timed_ms:
        return f"a pass took {timed_ms:.3g} ms at start-up, and {t_target_ms:.3g} ms in rounds"
    return None


def without_disturbed_steps(costs: Costs) -> Costs:
    """A draft step may have been timed once only. Any that is left out is timed again in rounds."""
    steps = costs.draft_ms.items()
    kept = {
        size: ms
        for size, ms in steps
        if not any(n > size and ms > NOISE * other for n, other in steps)
    }
    return replace(costs, draft_ms=kept)


def contradictions(sweep: Sequence[SweepPoint]) -> list[Contradiction]:
    found = []
    fixed = [point for point in sweep if point.gamma]  # `auto` mixes kinds of round
    for less, more in permutations(fixed, 2):
        if less.context > more.context or less.batch > more.batch:
            continue
        timings = []
        if less.verified_tokens <= more.verified_tokens:
            timings.append(("T_T", less.t_target_ms, more.t_target_ms))
        if less.gamma == more.gamma:
            timings.append(("T_D", less.t_draft_ms or 0.0, more.t_draft_ms or 0.0))
        for name, less_ms, more_ms in timings:
            if not (less_ms and more_ms):
                continue
            text = (
                f"{name} was {less_ms:.3g} ms {_where(less)}, and {more_ms:.3g} ms {_where(more)}"
            )
            if less_ms > NOISE * more_ms:
                found.append(Contradiction(less, text))
            elif (less.context, less.gamma) == (more.context, more.gamma) and _too_steep(
                less.batch, less_ms, more.batch, more_ms
            ):
                found.append(Contradiction(more, text))
    return found


def _too_steep(size: int, ms: float, larger_size: int, larger_ms: float) -> bool:
    return larger_ms > STEEPEST * ms * larger_size / size


def _two_passes(small: tuple[int, float], large: tuple[int, float]) -> str:
    return (
        f"a pass of size {small[0]} took {small[1]:.3g} ms, "
        f"and one of size {large[0]} took {large[1]:.3g} ms"
    )


def _where(point: SweepPoint) -> str:
    width = "plain" if point.gamma == 1 else f"γ={point.gamma}"
    context = f", context {point.context}" if point.context else ""
    return f"at batch {point.batch} ({width}{context})"
