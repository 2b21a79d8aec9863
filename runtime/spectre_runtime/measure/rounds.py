"""What the target did between two snapshots."""

import msgspec

from spectre_runtime.telemetry.snapshot import SourceTotals, Totals
from spectre_runtime.tuning import RoundKind


class RoundFigures(msgspec.Struct, frozen=True, kw_only=True):
    """None stands for a mean over nothing, such as T_D when nothing was drafted."""

    rounds: dict[RoundKind, int]
    tokens: int
    drafted: int
    accepted: int
    missed_replies: int
    mean_batch: float | None
    tokens_per_round: float | None  # for one request
    t_draft_ms: float | None
    t_target_ms: float | None
    wait_ms: float | None  # for drafts, in one round
    accept_length: float | None
    rollback_ratio: float | None
    branch_hit_rate: float | None
    prefill_ms_per_token: float | None
    draft_prefill_ms: float | None  # for one request
    sources: dict[str, SourceTotals] = {}  # by name, as in the snapshot's totals
    lookup_rounds: int = 0  # serial rounds that asked no drafter


def round_figures(gained: Totals) -> RoundFigures:
    """From the difference of two snapshots' totals, or the sum of several such."""
    rounds, seconds, accepted = sum(gained.rounds.values()), gained.seconds, gained.accepted
    request_rounds, with_drafts = gained.request_rounds, gained.drafted_request_rounds
    return RoundFigures(
        rounds=gained.rounds,
        tokens=gained.tokens,
        drafted=gained.drafted,
        accepted=accepted,
        missed_replies=gained.missed_replies,
        mean_batch=ratio(request_rounds, rounds),
        tokens_per_round=ratio(request_rounds + accepted, request_rounds),
        t_draft_ms=ratio(1000 * seconds.draft, gained.draft_steps),
        t_target_ms=ratio(1000 * seconds.verify, rounds),
        wait_ms=ratio(1000 * seconds.wait, rounds),
        accept_length=ratio(with_drafts + accepted, with_drafts),
        # Only a remote drafter counts rollbacks.
        rollback_ratio=ratio(gained.rollbacks, request_rounds)
        if gained.draft_steps and gained.drafted
        else None,
        branch_hit_rate=ratio(gained.branch_hits, gained.rollbacks),
        prefill_ms_per_token=ratio(1000 * seconds.prefill, gained.prefill_tokens),
        draft_prefill_ms=ratio(1000 * seconds.draft_prefill, gained.requests) or None,
        sources=gained.sources,
        lookup_rounds=gained.lookup_rounds,
    )


def ratio(total: float, count: float) -> float | None:
    return total / count if count > 0 else None
