"""Lets drafts be copied into a prepared pass just before its graph replays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from torch import Tensor

from spectre_runtime.engine.seams import Hooks, Seam

_before_replay: Callable[[Tensor], None] | None = None


@contextmanager
def before_replay(callback: Callable[[Tensor], None] | None) -> Iterator[None]:
    """`callback` gets the graph's buffer of input ids, if the body goes to replay a graph."""
    global _before_replay
    _before_replay = callback
    try:
        yield
    finally:
        _before_replay = None


def _load_then_call_back(
    original: Callable[..., None], graphs: DecodeCudaGraphRunner, *args: Any, **kwargs: Any
) -> None:
    original(graphs, *args, **kwargs)
    if _before_replay:
        _before_replay(graphs.buffers.input_ids)


HOOKS: Hooks = {Seam.GRAPH_LOAD_BATCH: _load_then_call_back}
