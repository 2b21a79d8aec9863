"""Speculative priority: draft work first, and a native step after every K draft steps."""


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
