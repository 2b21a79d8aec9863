"""What spectre needs of a server's KV memory."""

from spectre_runtime.engine.sglang_api.scheduler_types import Scheduler


def kv_tokens_in_use(scheduler: Scheduler) -> int:
    """In layers with full attention, and not counting the prefix cache, which can be evicted."""
    if scheduler.is_hybrid_swa:
        return max(0, scheduler.pool_stats_observer.get_pool_stats().full_num_used)
    free = scheduler.token_to_kv_pool_allocator.available_size()
    return max(0, scheduler.max_total_num_tokens - free - scheduler.tree_cache.evictable_size())
