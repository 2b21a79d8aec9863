"""Tokens a second that each kind of round would sustain, under measured costs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import comb

from spectre_runtime.spec.planner.formulas import expected_accept_length
from spectre_runtime.spec.planner.plan import Forecast, PassCost
from spectre_runtime.tuning import RoundKind


@dataclass(frozen=True, kw_only=True)
class Conditions(PassCost):
    speculating: int  # requests of the batch that a drafter can serve
    agreement: float  # that a draft is accepted, given those before it
    low_confidence_ratio: float = 1.0  # such a draft's chance of acceptance, over the mean
    draft_step: Callable[[int], float]  # seconds for a step, by sequences in it
    link: float = 0.0  # seconds that a wait takes beyond its draft steps
    serial_link: float | None = None  # `link` in serial rounds, if express ones make it differ
    host_overhead: float = 0.0  # seconds that the target's host adds to a round with drafts
    serial_host_overhead: float = 0.0
    shared_device: bool = False
    draft_prefill_s_per_token: float = 0.0  # on a shared device, for each token that is committed


def forecast(
    conditions: Conditions, kind: RoundKind, width: int, branch_hit_rate: float = 0.0
) -> Forecast:
    """The steady state when every round is of this kind."""
    batch, speculating = conditions.batch, conditions.speculating
    if kind == "plain":
        return Forecast(kind, 1, batch, conditions.verify(batch), 0.0)
    step = conditions.draft_step(speculating)
    if kind == "serial":
        link = conditions.link if conditions.serial_link is None else conditions.serial_link
        repair = link + (width - 1) * step
        return single_round(conditions, kind, width, speculating, wait=repair)

    def ready_after(verified: int) -> float:
        on_track = conditions.agreement**verified
        return on_track + (1 - on_track) * branch_hit_rate

    ahead = conditions.link + width * step
    if kind == "ordinary":
        rolled_back = 1 - ready_after(width)
        repair = conditions.link + (width - 1) * conditions.draft_step(
            max(1, round(speculating * rolled_back))
        )
        wait = repair * (1 - ready_after(width) ** speculating)
        return single_round(conditions, kind, width, speculating, wait, ahead)
    # A rolled-back request recovers when the drafter guesses its next bonus token.
    rolled_back = (1 - ready_after(width)) / (1 - ready_after(width) + ready_after(1))
    return single_round(conditions, kind, width, speculating * (1 - rolled_back), 0.0, ahead)


def single_round(
    conditions: Conditions,
    kind: RoundKind,
    width: int,
    with_drafts: float,
    wait: float,
    ahead: float = 0.0,
) -> Forecast:
    """One round in which `with_drafts` requests bring drafts. It lasts at least `ahead`."""
    batch = conditions.batch
    host = conditions.serial_host_overhead if kind == "serial" else conditions.host_overhead

    def outcome(accepted: float, verified: float) -> Forecast:
        verify = conditions.verify(verified) + host
        tokens = batch + accepted
        idle = wait + max(0.0, ahead - verify) + tokens * conditions.draft_prefill_s_per_token
        return Forecast(kind, width, tokens, verify, idle)

    accepted = with_drafts * (expected_accept_length(conditions.agreement, width) - 1)
    if not conditions.pass_sizes:
        return outcome(accepted, batch * width)
    everything = batch + with_drafts * (width - 1)
    ratio = round(conditions.low_confidence_ratio, 1)
    grades = _draft_grades(round(conditions.agreement, 2), ratio, width)
    options = [outcome(accepted, everything)]
    for size in conditions.pass_sizes:
        if batch + width - 1 <= size < everything:  # else no request could use its full width
            room, gained = float(size - batch), 0.0
            for gain, per_request in grades:
                taken = min(room, per_request * with_drafts)
                room, gained = room - taken, gained + taken * gain
            options.append(outcome(gained, size))
    return max(options, key=lambda option: option.rate)


@lru_cache(maxsize=4096)
def _draft_grades(
    agreement: float, low_confidence_ratio: float, width: int
) -> list[tuple[float, float]]:
    """A request's drafts as (chance of being committed, how many), best first.

    Confidence lets a round verify only the better drafts. To foresee that, each draft counts as
    either certain or uncertain, and is graded by the uncertain ones up to it.
    """
    chance = min(agreement * low_confidence_ratio, 0.99)
    certain_share = (agreement - chance) / (1 - chance)
    return [
        (
            chance**uncertain,
            sum(
                comb(depth, uncertain)
                * certain_share ** (depth - uncertain)
                * (1 - certain_share) ** uncertain
                for depth in range(max(1, uncertain), width)
            ),
        )
        for uncertain in range(width)
    ]
