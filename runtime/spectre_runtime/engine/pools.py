"""What spectre needs of a server's KV memory."""

from typing import Any

from spectre_runtime.engine.fatal import fatal


def require_plain_kv(scheduler: Any, model: str) -> None:
    """Rollback frees slots past a position, which says nothing about these kinds of state."""
    if scheduler.is_hybrid_ssm:
        fatal(f"{model} keeps Mamba state, which spectre cannot roll back. Choose another model.")
    if scheduler.is_hybrid_swa:
        fatal(
            f"{model} uses a sliding-window KV pool, which spectre cannot roll back. "
            "Choose another model."
        )


def kv_tokens_in_use(scheduler: Any) -> int:
    """Not counting the prefix cache, which gives way to anything."""
    free = scheduler.token_to_kv_pool_allocator.available_size()
    return max(0, scheduler.max_total_num_tokens - free - scheduler.tree_cache.evictable_size())
