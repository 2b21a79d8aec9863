"""Processor time around rounds: spectre's own, and SGLang's. On a GPU it decides the gain."""

from collections.abc import Callable
from time import thread_time
from typing import TypeVar

from spectre_runtime.telemetry.snapshot import Seconds

T = TypeVar("T")


class HostTime:
    """As a context, it counts its body as bookkeeping."""

    def __init__(self, seconds: Seconds) -> None:
        self._seconds = seconds
        self._entered = 0.0
        self._waited = 0.0
        self._round_ended: float | None = None

    def __enter__(self) -> None:
        self._entered = self._worked()

    def __exit__(self, *_: object) -> None:
        self._seconds.bookkeeping += self._worked() - self._entered

    def wait(self, for_device: Callable[[], T]) -> T:
        """A thread spins while it waits for CUDA, and that is not work."""
        started = thread_time()
        outcome = for_device()
        self.waited(thread_time() - started)
        return outcome

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def round_ends(self) -> None:
        self._round_ended = self._others()

    def round_begins(self) -> None:
        if self._round_ended is not None:
            self._seconds.scheduler += self._others() - self._round_ended

    def interrupted(self) -> None:
        self._round_ended = None

    def _others(self) -> float:
        return self._worked() - self._seconds.bookkeeping

    def _worked(self) -> float:
        return thread_time() - self._waited
