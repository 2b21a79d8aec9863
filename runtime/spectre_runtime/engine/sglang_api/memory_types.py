"""SGLang's request table, KV pool and prefix cache."""

from typing import Protocol

from torch import Tensor

from spectre_runtime.engine.sglang_api.described import describes


@describes("mem_cache.memory_pool.ReqToTokenPool")
class ReqToTokenPool(Protocol):
    size: int
    req_to_token: Tensor  # the KV slot of each row's each position

    def alloc_rows(self, count: int) -> list[int]: ...
    def free_rows(self, rows: list[int]) -> None: ...


@describes("mem_cache.memory_pool.MambaPool")
class StatePool(Protocol):
    size: int
    mamba_cache: object

    def clear_slots(self, slots: Tensor) -> None: ...
    def copy_from(self, sources: Tensor, destinations: Tensor) -> None: ...


@describes("mem_cache.allocator.mamba.MambaSlotAllocator")
class StateAllocator(Protocol):
    def available_size(self) -> int: ...
    def alloc(self, count: int) -> Tensor | None: ...
    def free(self, slots: Tensor) -> None: ...


@describes("mem_cache.memory_pool.HybridReqToTokenPool")
class HybridReqToTokenPool(ReqToTokenPool, Protocol):
    """Of a model with recurrent layers, whose state for one sequence fills one slot."""

    mamba_pool: StatePool
    mamba_allocator: StateAllocator
    req_index_to_mamba_index_mapping: Tensor


@describes("mem_cache.allocator.token.TokenToKVPoolAllocator")
@describes("mem_cache.allocator.paged.PagedTokenToKVPoolAllocator")
class KvAllocator(Protocol):
    page_size: int

    def available_size(self) -> int: ...
    def alloc(self, num_tokens: int) -> Tensor | None: ...
    def free(self, slots: Tensor) -> None: ...
    def alloc_extend(self, *lengths_and_last_slots: Tensor | int) -> Tensor | None: ...
    def free_page_ids(self, pages: Tensor) -> None: ...


@describes("mem_cache.memory_pool.MHATokenToKVPool")
class KvPool(Protocol):
    _kv_copy_config: object | None

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]: ...


@describes("mem_cache.swa_memory_pool.SWAKVPool")
class SlidingWindowKvPool(KvPool, Protocol):
    layers_mapping: dict[int, tuple[int, bool]]  # the second is true in the window layers' pool

    def translate_loc_from_full_to_swa(self, slots: Tensor) -> Tensor: ...


@describes("mem_cache.base_prefix_cache.BasePrefixCache")
class PrefixCache(Protocol):
    def evictable_size(self) -> int: ...
    def supports_prefix_sharing(self) -> bool: ...
    def evict_for_alloc(self, wanted: object) -> object: ...
