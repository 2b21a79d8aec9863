"""What the target did between two snapshots."""

from collections.abc import Sequence
from operator import attrgetter

import msgspec

from spectre_runtime.telemetry.snapshot import SourceTotals, Totals
from spectre_runtime.tuning import ROUND_KINDS, RoundKind

Stretch = tuple[Totals, Totals]  # before and after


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


def round_figures(stretches: Sequence[Stretch]) -> RoundFigures:
    """Means over all the stretches together."""

    def gain(counter: str) -> float:
        read = attrgetter(counter)
        return sum(read(after) - read(before) for before, after in stretches)

    rounds = {
        kind: sum(after.rounds[kind] - before.rounds[kind] for before, after in stretches)
        for kind in ROUND_KINDS
    }
    all_rounds = sum(rounds.values())
    accepted, drafted = gain("accepted"), gain("drafted")
    request_rounds, with_drafts = gain("request_rounds"), gain("drafted_request_rounds")
    return RoundFigures(
        rounds=rounds,
        tokens=int(gain("tokens")),
        drafted=int(drafted),
        accepted=int(accepted),
        missed_replies=int(gain("missed_replies")),
        mean_batch=ratio(request_rounds, all_rounds),
        tokens_per_round=ratio(request_rounds + accepted, request_rounds),
        t_draft_ms=ratio(1000 * gain("seconds.draft"), gain("draft_steps")),
        t_target_ms=ratio(1000 * gain("seconds.verify"), all_rounds),
        wait_ms=ratio(1000 * gain("seconds.wait"), all_rounds),
        accept_length=ratio(with_drafts + accepted, with_drafts),
        # Only a remote drafter counts rollbacks.
        rollback_ratio=ratio(gain("rollbacks"), request_rounds) if gain("draft_steps") else None,
        branch_hit_rate=ratio(gain("branch_hits"), gain("rollbacks")),
        prefill_ms_per_token=ratio(1000 * gain("seconds.prefill"), gain("prefill_tokens")),
        draft_prefill_ms=ratio(1000 * gain("seconds.draft_prefill"), gain("requests")) or None,
        sources=_source_gains(stretches),
        lookup_rounds=int(gain("lookup_rounds")),
    )


def _source_gains(stretches: Sequence[Stretch]) -> dict[str, SourceTotals]:
    gains: dict[str, SourceTotals] = {}
    for before, after in stretches:
        for name, later in after.sources.items():
            earlier = before.sources.get(name, SourceTotals())  # it may have joined since
            total = gains.setdefault(name, SourceTotals())
            total.drafted += later.drafted - earlier.drafted
            total.accepted += later.accepted - earlier.accepted
    return gains


def ratio(total: float, count: float) -> float | None:
    return total / count if count > 0 else None
