"""Where drafting enters an ordinary SGLang scheduler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.schedule_batch import NextBatchPlan, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler

from spectre_runtime.engine.drafter import status, window_heads
from spectre_runtime.engine.drafter.service import DraftService
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.link.transport.control import ask_to_drain
from spectre_runtime.worker_spec import DrafterSpec, current_spec

_service: DraftService | None = None  # a process has one scheduler


def _start(original: Callable[..., None], scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
    global _service
    original(scheduler, *args, **kwargs)
    spec = current_spec()
    assert isinstance(spec, DrafterSpec)
    _service = DraftService(scheduler, spec)


def _schedule(
    original: Callable[..., Any],
    scheduler: Scheduler,
    running_batch: ScheduleBatch,
    last_batch: ScheduleBatch | None,
) -> NextBatchPlan:
    assert _service
    _service.before_native_step(running_batch)
    plan = original(scheduler, running_batch, last_batch)
    _service.after_scheduling(plan)
    return plan


def _idle_unless_drafting(original: Callable[..., None], scheduler: Scheduler) -> None:
    if not (_service and _service.has_work):
        original(scheduler)


def _sleep_unless_drafting(original: Callable[..., None], scheduler: Scheduler) -> None:
    if _service and _service.cache.held_rows and scheduler.idle_sleeper is not None:
        _service.draft_while_idle()
    else:
        original(scheduler)


def _flush(original: Callable[..., bool], scheduler: Scheduler, *args: Any, **kwargs: Any) -> bool:
    if _service:
        _service.forget_everything()
    return original(scheduler, *args, **kwargs)


def _with_held(counter: str, original: Callable[..., int], observer: object) -> int:
    """So that SGLang's check for leaks adds up."""
    return original(observer) + (getattr(_service.cache, counter) if _service else 0)


def _drain_at_once(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """In the HTTP process. The server's own requests may take long to finish."""
    original(*args, **kwargs)
    if isinstance(spec := current_spec(), DrafterSpec):
        ask_to_drain(spec.listen)


def _finish_drain(original: Callable[..., Any], *args: Any) -> Any:
    if _service:
        _service.finish_drain()
    return original(*args)


HOOKS: Hooks = {
    Seam.SCHEDULER_INIT: _start,
    Seam.NEXT_BATCH: _schedule,
    Seam.ON_IDLE: _idle_unless_drafting,
    Seam.SLEEP_ON_IDLE: _sleep_unless_drafting,
    Seam.FLUSH_CACHE: _flush,
    Seam.ON_SIGTERM: _drain_at_once,
    Seam.SHUT_DOWN: _finish_drain,
    Seam.SESSION_HELD_TOKENS: partial(_with_held, "held_tokens"),
    Seam.SESSION_HELD_ROWS: partial(_with_held, "held_rows"),
    Seam.SESSION_HELD_STATES: partial(_with_held, "held_states"),
    **status.HOOKS,
    **window_heads.HOOKS,
}
