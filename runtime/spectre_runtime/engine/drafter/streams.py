"""Where draft work goes on a GPU, among the scheduler's streams."""

from collections.abc import Iterator
from contextlib import contextmanager

from sglang.srt.managers.scheduler import Scheduler


@contextmanager
def forward_stream(scheduler: Scheduler, waited_for: bool = True) -> Iterator[None]:
    """Orders work after the scheduler's writes and any pass for its own requests."""
    if scheduler.device == "cpu" or not scheduler.enable_overlap:
        yield
        return
    with scheduler.forward_stream_ctx:
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
        yield
    if waited_for:  # by the host, before the scheduler goes on, so that needs no barrier
        scheduler.tp_worker.model_runner.shared_read_done_event = None
