"""Requests whose prompt is given as embeddings."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.schedule_policy import AddReqResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner

from spectre_runtime.engine.seams import Hooks, Seam


def embeddings_refusal(model: Any, request: Any) -> str | None:
    is_given = request.input_embeds is not None or request.positional_embed_overrides is not None
    if is_given and not _reads_embeddings(model.__class__):
        return f"SGLang's {type(model).__name__} takes no embeddings. Send text or token ids."
    return None


@cache
def _reads_embeddings(model_class: Any) -> bool:
    """Some of SGLang's models raise on the argument, and others answer as if it were not there."""
    if "input_embeds" not in inspect.signature(model_class.forward).parameters:
        return False
    body = ast.parse(textwrap.dedent(inspect.getsource(model_class.forward)))
    return any(isinstance(node, ast.Name) and node.id == "input_embeds" for node in ast.walk(body))


def _kind(req: Req) -> tuple[bool, bool]:
    return req.input_embeds is None, req.multi_item_delimiter_indices is None


def _admit_one_kind(
    original: Callable[..., object], adder: Any, req: Req, *args: Any, **kwargs: Any
) -> object:
    """A prefill takes embeddings for all of its requests or for none, and likewise delimiters."""
    admitted: list[Req] = adder.can_run_list
    if admitted and _kind(admitted[0]) != _kind(req):
        return AddReqResult.OTHER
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
