"""How a long measurement tells its caller where it is."""


class Progress:
    """Says nothing. A command overrides what it wants to show."""

    def begin(self, label: str, steps: int) -> None:
        """A stage starts."""

    def advance(self, steps: int = 1) -> None:
        """Part of it is done."""

    def finish(self, outcome: str) -> None:
        """It is over, and the result so far includes it."""
