"""What FlashInfer is told when SGLang's own code plans a verification with a window."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.flashinfer_backend import FlashInferIndicesUpdaterPrefill

from spectre_runtime.engine.seams import Seam
from spectre_runtime.engine.target.algorithm import ChainVerifyInput
from spectre_runtime.engine.target.flashinfer_window import HOOKS

WINDOW = 1023


def planned_windows(hook):
    """Of the window layers' plan, and of the other layers'."""
    windows = []

    def plan(updater, *args, window_left, **kwargs):
        windows.append(window_left)

    updater = SimpleNamespace(
        sliding_window_size=WINDOW,
        prefill_wrapper_ragged=None,
        kv_indptr=[torch.zeros(2), torch.zeros(2)],
        qo_indptr=[torch.zeros(2), torch.zeros(2)],
        _swa_kv_pool=None,
        call_begin_forward=lambda *args, **kwargs: hook(plan, updater, *args, **kwargs),
    )
    lengths = torch.tensor([5000])
    batch = torch.tensor([1]), lengths, lengths + 4, 5004, None
    FlashInferIndicesUpdaterPrefill.update_sliding_window(
        updater, *batch, [object(), object()], False, None, ChainVerifyInput(4), plan=None
    )
    return windows


def test_a_chain_is_planned_with_the_window_that_sglang_leaves_out():
    assert planned_windows(lambda original, *args, **kwargs: original(*args, **kwargs)) == [-1, -1]
    assert planned_windows(HOOKS[Seam.PLAN_FLASHINFER_PREFILL]) == [WINDOW, -1]
