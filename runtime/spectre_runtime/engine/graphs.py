"""Further sets of CUDA graphs for a model, captured by SGLang's own runner."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_exec

from spectre_runtime.control.widths import coarse_batches, graph_batches
from spectre_runtime.worker_spec import TargetSpec, current_spec

_largest_batch: int | None = None  # of the set that is being captured, if it is a coarse one


def has_graphs(runner: Any) -> bool:
    return isinstance(runner.decode_cuda_graph_runner, DecodeCudaGraphRunner)


def capture(runner: Any, backend: Any, coarse_up_to: int | None = None, **options: int) -> Any:
    """A graph runner like the model's own, on another attention backend."""
    global _largest_batch
    own_backend, runner.attn_backend = runner.attn_backend, backend
    _largest_batch = coarse_up_to
    try:
        return type(runner.decode_cuda_graph_runner)(runner, attn_backend=backend, **options)
    finally:
        runner.attn_backend, _largest_batch = own_backend, None


def _fewer_batch_sizes(
    original: Callable[..., Any], runner: Any, captured_req_width: int = 1, **options: Any
) -> tuple[list[int], list[int]]:
    sizes, compiled = original(runner, captured_req_width, **options)
    if _largest_batch is not None:
        sizes = coarse_batches([size for size in sizes if size <= _largest_batch])
    elif isinstance(current_spec(), TargetSpec) and not get_exec().graph.disable_cuda_graph_padding:
        sizes = graph_batches(captured_req_width, sizes)
    return sizes, [size for size in compiled if size in sizes]


HOOKS: dict[str, Callable[..., Any]] = {
    "model_executor.runner.base_cuda_graph_runner.get_batch_sizes_to_capture": _fewer_batch_sizes,
}
