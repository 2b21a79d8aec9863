"""Refuses an adapter that was made for another model. SGLang finds out at its first request."""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.sglang_api.lora import misshapen_weight, rehearse_loading
from spectre_runtime.engine.sglang_api.seams import Hooks, Seam
from spectre_runtime.engine.startup.fatal import fatal


def _misfit(manager: Any, ref: Any) -> str | None:
    try:
        rehearse_loading(manager, ref.lora_id)
        if name := misshapen_weight(manager, ref.lora_id):
            raise ValueError(f"{name} has another shape")
    except (AssertionError, RuntimeError, ValueError, LookupError) as error:
        cause = str(error).rstrip(".")
        return f"adapter {ref.lora_name} does not fit this model ({cause}). Use one made for it."
    return None


def _check_new_adapter(original: Callable[..., None], manager: Any, ref: Any, *args: Any) -> None:
    """SGLang turns the error into a failed load."""
    original(manager, ref, *args)
    if hasattr(manager, "memory_pool") and (reason := _misfit(manager, ref)):
        del manager.loras[ref.lora_id], manager.configs[ref.lora_id]
        raise ValueError(f"The {reason}")


def _check_first_adapters(original: Callable[..., None], manager: Any) -> None:
    original(manager)
    for ref in manager.lora_refs.values():
        if reason := _misfit(manager, ref):
            fatal(f"in --lora-paths, the {reason}")


HOOKS: Hooks = {
    Seam.LORA_READ_WEIGHTS: _check_new_adapter,
    Seam.LORA_READ_TENSORS: _check_new_adapter,
    Seam.LORA_BUILD_POOL: _check_first_adapters,
}
