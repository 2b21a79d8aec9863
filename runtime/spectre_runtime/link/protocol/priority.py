"""Speculative priority: draft work first, and a native step after every K draft steps."""

# While native requests run, drafts may take this much of the server's time before branches stop.
_DRAFT_SHARE_WITH_BRANCHES = 0.6
_FEW_NATIVE_REQUESTS = 4


def has_time_for_branches(native_requests: int, draft_share: float) -> bool:
    """Branches ride in steps that run anyway, so a few native requests need not stop them."""
    return not native_requests or (
        native_requests <= _FEW_NATIVE_REQUESTS and draft_share < _DRAFT_SHARE_WITH_BRANCHES
    )


class Priority:
    def __init__(self, native_every: int) -> None:
        self._native_every = native_every
        self._draft_steps = 0

    def draft_steps_allowed(self) -> int:
        """Before the drafter's own server must get its turn."""
        return max(0, self._native_every - self._draft_steps)

    def drafted(self, steps: int) -> None:
        self._draft_steps += steps

    def native_had_its_turn(self) -> None:
        self._draft_steps = 0
