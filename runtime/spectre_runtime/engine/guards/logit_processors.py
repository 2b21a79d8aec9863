"""Runs clients' logit processors so that one that fails ends only its own request."""

import logging
from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req, ScheduleBatch
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

from spectre_runtime.engine.http.request_checks import MAX_LOGIT
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.hook_registry import install_hooks

Processor = Callable[[torch.Tensor, list[Any]], torch.Tensor]
Row = tuple[Req, Any]  # a request and its `custom_params`

logger = logging.getLogger(__name__)


def _name_the_requests(
    original: Callable[..., SamplingBatchInfo], cls: type, batch: ScheduleBatch, *args: Any
) -> SamplingBatchInfo:
    """SGLang keeps this list in step with the batch, and hands each processor its rows of it."""
    info = original(cls, batch, *args)
    if info.custom_params is not None:
        info.custom_params = list(zip(batch.reqs, info.custom_params, strict=True))
    return info


def _contained(original: Callable[..., Processor], *args: Any) -> Processor:
    load = cache(lambda: original(*args))  # loading runs the client's code too

    def process(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
        try:
            result = load()(logits.clone(), [params for _, params in rows])
            if result.shape != logits.shape or not (result.amax(1) > -MAX_LOGIT).all():
                raise ValueError("it must return logits of the same shape, with a token to choose")
            return result.to(logits).clamp(max=MAX_LOGIT)
        except (Exception, SystemExit) as error:
            if len(rows) > 1:  # these requests share the processor, but not its parameters
                return torch.cat([process(logits[i, None], [row]) for i, row in enumerate(rows)])
            logger.warning("A request's logit processor failed", exc_info=True)
            message = f"custom_logit_processor failed: {error!a:.300}"
            rows[0][0].to_finish = FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
            return logits

    return process


def _in_the_scheduler(original: Callable[..., None], scheduler: object) -> None:
    """Only there, since the HTTP process loads a processor to look at its class."""
    install_hooks({Seam.LOAD_LOGIT_PROCESSOR: _contained})
    original(scheduler)


HOOKS: Hooks = {Seam.NEW_SAMPLING_INFO: _name_the_requests, Seam.INIT_WORKER: _in_the_scheduler}
