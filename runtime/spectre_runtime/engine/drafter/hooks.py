"""Where drafting enters an ordinary SGLang scheduler."""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.drafter.service import DraftService
from spectre_runtime.worker_spec import DrafterSpec, current_spec

_service: DraftService | None = None  # a process has one scheduler


def _start(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    global _service
    original(scheduler, *args, **kwargs)
    spec = current_spec()
    assert isinstance(spec, DrafterSpec)
    _service = DraftService(scheduler, spec)


def _schedule(
    original: Callable[..., Any], scheduler: Any, running_batch: Any, last_batch: Any
) -> Any:
    assert _service
    _service.before_native_step(running_batch)
    plan = original(scheduler, running_batch, last_batch)
    _service.after_scheduling(plan)
    return plan


def _idle_unless_drafting(original: Callable[..., None], scheduler: Any) -> None:
    if not (_service and _service.has_work):
        original(scheduler)


def _sleep_unless_drafting(original: Callable[..., None], scheduler: Any) -> None:
    if _service and _service.model.held_rows and scheduler.idle_sleeper is not None:
        _service.draft_while_idle()
    else:
        original(scheduler)


def _flush(original: Callable[..., bool], scheduler: Any, *args: Any, **kwargs: Any) -> bool:
    if _service:
        _service.forget_everything()
    return original(scheduler, *args, **kwargs)


def _held_tokens(original: Callable[..., int], observer: Any) -> int:
    return original(observer) + (_service.model.held_tokens if _service else 0)


def _held_rows(original: Callable[..., int], observer: Any) -> int:
    return original(observer) + (_service.model.held_rows if _service else 0)


_OBSERVER = "managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver"
HOOKS: dict[str, Callable[..., Any]] = {
    "managers.scheduler.Scheduler.__init__": _start,
    "managers.scheduler.Scheduler.get_next_batch_to_run": _schedule,
    "managers.scheduler.Scheduler.on_idle": _idle_unless_drafting,
    "managers.scheduler.Scheduler.maybe_sleep_on_idle": _sleep_unless_drafting,
    "managers.scheduler.Scheduler.flush_cache": _flush,
    # So that SGLang's check for leaks adds up.
    f"{_OBSERVER}.session_held_tokens": _held_tokens,
    f"{_OBSERVER}.session_held_req_count": _held_rows,
}
