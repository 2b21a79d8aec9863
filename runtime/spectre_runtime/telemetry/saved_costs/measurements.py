"""What `up` and `profile` measure, and save for a later start."""

import msgspec


class Costs(msgspec.Struct, frozen=True, kw_only=True):
    verify_ms: dict[int, float]  # by tokens in the pass, at a short context
    draft_ms: dict[int, float] = {}  # one draft step, by sequences in it
    agreement: float | None = None  # how often a draft is accepted, given those before it


class SweepPoint(msgspec.Struct, frozen=True, kw_only=True):
    """Means over a few rounds of one width, with a batch that stays the same."""

    context: int  # as asked for; 0 leaves the prompts as they are
    prompt_tokens: float  # the batch's mean
    batch: int
    gamma: int | None  # 1 for plain rounds; None for `auto`, which chooses its own
    rounds: int
    round_ms: float  # by the clock: T_T, the wait for drafts and the scheduler's own work
    t_target_ms: float
    wait_ms: float
    verified_tokens: float  # in one round
    prefill_ms_per_token: float
    t_draft_ms: float | None = None
    accept_length: float | None = None
    rollback_ratio: float | None = None
    branch_hit_rate: float | None = None
    r_star: float | None = None
