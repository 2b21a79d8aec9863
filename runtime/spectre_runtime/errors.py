"""Failures that reach the user as one message: the cause, then the remedy."""


class SpectreError(Exception):
    exit_code = 1


class UsageError(SpectreError):
    """A wrong call or setting."""

    exit_code = 2
