"""Further sets of CUDA graphs for a model, captured by SGLang's own runner."""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.sglang_api.config import get_exec
from spectre_runtime.engine.sglang_api.graphs import new_graph_runner
from spectre_runtime.engine.sglang_api.runner_types import (
    AttentionBackend,
    GraphRunner,
    ModelRunner,
)
from spectre_runtime.engine.sglang_api.seams import Hooks, Seam
from spectre_runtime.widths import coarse_batches, graph_batches
from spectre_runtime.worker_spec import TargetSpec, current_spec

_max_batch_size: int | None = None  # of the set that is being captured, if it is a coarse one


def capture(
    runner: ModelRunner, backend: AttentionBackend, coarse_up_to: int | None = None, **options: int
) -> GraphRunner:
    """A graph runner like the model's own, on another attention backend."""
    global _max_batch_size
    own_backend, runner.attn_backend = runner.attn_backend, backend
    _max_batch_size = coarse_up_to
    try:
        return new_graph_runner(runner, backend, **options)
    finally:
        runner.attn_backend, _max_batch_size = own_backend, None


def _fewer_batch_sizes(
    original: Callable[..., Any], runner: ModelRunner, captured_req_width: int = 1, **options: Any
) -> tuple[list[int], list[int]]:
    sizes, compiled = original(runner, captured_req_width, **options)
    if _max_batch_size is not None:
        sizes = coarse_batches([size for size in sizes if size <= _max_batch_size])
    elif isinstance(current_spec(), TargetSpec) and not get_exec().graph.disable_cuda_graph_padding:
        sizes = graph_batches(captured_req_width, sizes)
    return sizes, [size for size in compiled if size in sizes]


HOOKS: Hooks = {
    Seam.GRAPH_BATCH_SIZES: _fewer_batch_sizes,
}
