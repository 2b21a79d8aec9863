"""SGLang's functions on the state of linear attention and Mamba layers."""

from collections.abc import Callable
from typing import cast

from sglang.srt.configs import hybrid_arch
from sglang.srt.mem_cache import base_prefix_cache
from sglang.srt.speculative import spec_utils
from torch import Tensor

from spectre_runtime.engine.sglang_api.batch_types import ScheduleBatch
from spectre_runtime.engine.sglang_api.memory_types import HybridReqToTokenPool, PrefixCache
from spectre_runtime.engine.sglang_api.runner_types import ModelConfig, ModelRunner, TpWorker

prepare_state_tracking: Callable[[ScheduleBatch], None] = spec_utils.prepare_mamba_track_for_verify
# From each request's accepted length, the pass's index of each chain position, and the width.
commit_states: Callable[[TpWorker, ScheduleBatch, Tensor, Tensor, int], None] = (
    spec_utils.commit_mamba_states_after_verify
)


def is_recurrent(config: ModelConfig) -> bool:
    return hybrid_arch.mambaish_config(config) is not None


def state_table(runner: ModelRunner) -> HybridReqToTokenPool | None:
    """The request table, if the model has recurrent state."""
    table = cast(HybridReqToTokenPool, runner.req_to_token_pool)
    return table if is_recurrent(runner.model_config) else None


def fill_state_scratch(runner: ModelRunner, requests: int, value: float) -> None:
    """Where a verification of so many requests keeps the state after each position."""
    if (table := state_table(runner)) is not None:
        scratch = getattr(table.mamba_pool.mamba_cache, "intermediate_ssm", None)
        if scratch is not None:
            scratch[:, :requests] = value


def state_slots_per_request(runner: ModelRunner) -> int:
    """The most that SGLang takes for one running request, its cached checkpoints included."""
    return runner.kv_cache_configurator._calculate_mamba_ratio()


def evict_states(cache: PrefixCache, count: int) -> None:
    if count > 0 and cache.supports_prefix_sharing():
        cache.evict_for_alloc(base_prefix_cache.EvictParams(mamba_num=count))
