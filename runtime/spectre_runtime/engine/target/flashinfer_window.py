"""Verification with a sliding window on FlashInfer.

SGLang plans a verification without the window, since its own algorithms bring a mask. FlashInfer
then leaves the window out of its kernel, and the draft at position i would see i keys too many.
"""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.target.algorithm import ChainVerifyInput


def _plan_with_window(
    original: Callable[..., None], updater: Any, *args: Any, **kwargs: Any
) -> None:
    # The first of the two plans is that of the window layers.
    is_for_windows = any(arg is updater.kv_indptr[0] for arg in args)
    if is_for_windows and any(isinstance(arg, ChainVerifyInput) for arg in args):
        kwargs["window_left"] = updater.sliding_window_size
    original(updater, *args, **kwargs)


HOOKS: Hooks = {Seam.PLAN_FLASHINFER_PREFILL: _plan_with_window}
