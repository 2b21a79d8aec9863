"""Processor time around rounds: spectre's own, and SGLang's. On a GPU it decides the gain."""

from time import thread_time

from spectre_runtime.telemetry.snapshot import Seconds


class HostTime:
    """As a context, it counts its body as bookkeeping."""

    def __init__(self, seconds: Seconds) -> None:
        self._seconds = seconds
        self._entered = 0.0
        self._round_ended: float | None = None

    def __enter__(self) -> None:
        self._entered = thread_time()

    def __exit__(self, *_: object) -> None:
        self._seconds.bookkeeping += thread_time() - self._entered

    def round_ends(self) -> None:
        self._round_ended = self._others()

    def round_begins(self) -> None:
        if self._round_ended is not None:
            self._seconds.scheduler += self._others() - self._round_ended

    def interrupted(self) -> None:
        self._round_ended = None

    def _others(self) -> float:
        return thread_time() - self._seconds.bookkeeping
