"""An attention backend and a graph runner for each width that rounds may have.

FlashAttention 3 and TRT-LLM attention fix the verify width when they are built, graphs or not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_context, get_parallel, get_spec

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.engine.passes.graphs import capture, has_graphs, new_backend
from spectre_runtime.engine.startup.fatal import announce
from spectre_runtime.widths import graph_widths
from spectre_runtime.worker_spec import TargetSpec


class _Backend(NamedTuple):
    attention: AttentionBackend
    graphs: DecodeCudaGraphRunner  # None where the runner has no graphs


class WidthBackends:
    def __init__(self, runner: ModelRunner, spec: TargetSpec) -> None:
        """Call once SGLang has built the widest backend and captured its graphs."""
        self._runner = runner
        self._widest = widest = spec.max_gamma
        self.ragged = isinstance(runner.attn_backend, CpuAttention)
        own = _Backend(runner.attn_backend, runner.decode_cuda_graph_runner)
        if self.ragged:
            self._by_width = dict.fromkeys(range(1, widest + 1), own)
        else:
            self._by_width = {widest: own}
            widths = graph_widths(widest, spec.tuning.gamma)
            for number, width in enumerate(widths[-2::-1], start=2):
                if has_graphs(runner) and get_parallel().tp_rank == 0:
                    announce(f"capturing CUDA graphs for width {width} ({number} of {len(widths)})")
                self._by_width[width] = self._build(width)
        self.widths = sorted(self._by_width)

    def has_graph(self, width: int, batch_size: int) -> bool:
        if not has_graphs(self._runner):
            return False
        graphs = self._by_width[width].graphs
        if graphs.disable_padding:
            return batch_size in graphs.capture_bs
        return batch_size <= graphs.max_bs

    @contextmanager
    def use(self, width: int) -> Iterator[None]:
        runner = self._runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._by_width[width]
        # Prefill graphs were captured on the backend that SGLang built, so they must not verify.
        prefill_graphs, runner.prefill_cuda_graph_runner = runner.prefill_cuda_graph_runner, None
        try:
            yield
        finally:
            runner.prefill_cuda_graph_runner = prefill_graphs
            runner.attn_backend, runner.decode_cuda_graph_runner = self._by_width[self._widest]

    def _build(self, width: int) -> _Backend:
        runner = self._runner
        with configured_width(width):
            # One width runs at a time, so all share the scratch memory of SGLang's own backend.
            backend = new_backend(runner)
            runner.kv_index_translator.bind_and_verify_backends([backend])
            if not has_graphs(runner):
                return _Backend(backend, None)
            shape = {"speculative_num_steps": width - 1, "speculative_num_draft_tokens": width}
            return _Backend(backend, capture(runner, backend, None, **shape))


@contextmanager
def configured_width(width: int) -> Iterator[None]:
    """SGLang's backends and graph runners read their width from its settings as they are built."""

    def configure(tokens: int) -> None:
        shape = {"speculative_num_steps": tokens - 1, "speculative_num_draft_tokens": tokens}
        get_context().override("spectre.widths", **shape)

    widest = get_spec().speculative_num_draft_tokens
    configure(width)
    try:
        yield
    finally:
        configure(widest)
