"""The settings that SGLang has resolved for this process."""

from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.environ import envs

from spectre_runtime.engine.sglang_api.config_types import (
    ExecConfig,
    MemoryConfig,
    ModelSourceConfig,
    ObservabilityConfig,
    ParallelContext,
    RuntimeContext,
    ServingConfig,
    SpecConfig,
)

get_exec: Callable[[], ExecConfig] = runtime_context.get_exec
get_spec: Callable[[], SpecConfig] = runtime_context.get_spec
get_serving: Callable[[], ServingConfig] = runtime_context.get_serving
get_model: Callable[[], ModelSourceConfig] = runtime_context.get_model
get_memory: Callable[[], MemoryConfig] = runtime_context.get_memory
get_observability: Callable[[], ObservabilityConfig] = runtime_context.get_observability
get_schedule: Callable[[], Any] = runtime_context.get_schedule
get_parallel: Callable[[], ParallelContext] = runtime_context.get_parallel
get_context: Callable[[], RuntimeContext] = runtime_context.get_context


def serves_adapters() -> bool:
    return bool(runtime_context.get_lora().enable_lora)


def uses_rust_server() -> bool:
    return envs.SGLANG_RUST_SERVER.get()
