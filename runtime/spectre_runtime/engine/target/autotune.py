"""Keeps FlashInfer's autotuning pass as small as it is in plain SGLang."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.runner.eager_runner import EagerRunner

from spectre_runtime.engine.seams import Hooks, Seam

_LEAST_TOKENS = 1024  # so that every graph's size is tuned, however few requests may run


def _as_many_tokens_as_plain(original: Callable[..., Any], runner: EagerRunner) -> Any:
    """SGLang would allocate logits for the widest round of every request, which is tens of GiB."""
    requests, width = runner._eager_max_bs, runner._eager_num_tokens_per_req
    runner._eager_max_bs = min(requests, -(-max(requests, _LEAST_TOKENS) // width))
    try:
        return original(runner)
    finally:
        runner._eager_max_bs = requests


HOOKS: Hooks = {Seam.AUTOTUNE_BUFFERS: _as_many_tokens_as_plain}
