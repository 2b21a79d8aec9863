"""Requests whose prompt is given as embeddings."""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.sglang_api.batch_types import ForwardBatch
from spectre_runtime.engine.sglang_api.request_types import Req
from spectre_runtime.engine.sglang_api.requests import END_ADMISSION
from spectre_runtime.engine.sglang_api.runner_types import ModelRunner
from spectre_runtime.engine.sglang_api.seams import Hooks, Seam


def _admit_one_kind(
    original: Callable[..., object], adder: Any, req: Req, *args: Any, **kwargs: Any
) -> object:
    """A prefill takes embeddings for all of its tokens, or for none."""
    admitted: list[Req] = adder.can_run_list
    if admitted and (admitted[0].input_embeds is None) != (req.input_embeds is None):
        return END_ADMISSION
    return original(adder, req, *args, **kwargs)


def _in_the_models_type(
    original: Callable[..., dict[str, Any]], runner: ModelRunner, batch: ForwardBatch, *args: Any
) -> dict[str, Any]:
    """SGLang makes them bfloat16 for any model."""
    arguments = original(runner, batch, *args)
    if batch.input_embeds is not None and batch.replace_embeds is None:
        arguments["input_embeds"] = batch.input_embeds.to(runner.dtype)
    return arguments


HOOKS: Hooks = {Seam.ADMIT_REQUEST: _admit_one_kind, Seam.PREFILL_ARGUMENTS: _in_the_models_type}
