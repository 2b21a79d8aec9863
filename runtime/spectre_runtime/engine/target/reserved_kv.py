"""Rounds reserve KV slots ahead of a request's tokens. These hooks make SGLang allow for that."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache.allocation_sizing import get_alloc_reserve_per_decode
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator

from spectre_runtime.engine.seams import Hooks, Seam


def _widen_request_rows(original: Callable[[], int]) -> int:
    """SGLang reserves slots for two rounds ahead, yet widens request rows for only one."""
    return original() + get_alloc_reserve_per_decode()


def _fit_answer_to_pool(
    original: Callable[..., int | None],
    allocator: BaseTokenToKVPoolAllocator,
    *args: Any,
    **kwargs: Any,
) -> int | None:
    """Shortens an answer that would fill the pool, so that its reserved slots still fit."""
    without_reserve = original(allocator, *args, **kwargs)
    if not without_reserve:
        return without_reserve
    kwargs["token_capacity"] -= get_alloc_reserve_per_decode()
    return original(allocator, *args, **kwargs) or 1  # the first token needs no round


def _keep_only_written_kv(original: Callable[..., bool], sessions: object, req: Req) -> bool:
    """A streaming session would count the reserved slot of a turn's last token as written."""
    kv, written = req.kv, req.kv.kv_committed_len
    if not original(sessions, req):
        return False
    all_but_last_token = len(req.origin_input_ids) + len(req.output_ids) - bool(req.output_ids)
    kv.kv_committed_len = min(kv.kv_committed_len, written, all_but_last_token)
    return True


HOOKS: Hooks = {
    Seam.EXTRA_ROW_LENGTH: _widen_request_rows,
    Seam.MAX_NEW_TOKENS_FOR_MEMORY: _fit_answer_to_pool,
    Seam.CACHE_SESSION_TURN: _keep_only_written_kv,
}
