"""An attention backend and a graph runner for each width that rounds may have.

FlashAttention 3 and TRT-LLM attention fix the verify width when they are built, graphs or not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_context

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.worker_spec import TargetSpec

# Each costs a workspace and a set of graphs.
_FIXED_WIDTHS = (1, 2, 4)


class Widths:
    def __init__(self, runner: Any, spec: TargetSpec) -> None:
        """Call once SGLang has built the widest backend and captured its graphs."""
        self._runner = runner
        self._widest = widest = spec.max_gamma
        self.ragged = isinstance(runner.attn_backend, CpuAttention)
        own = (runner.attn_backend, runner.decode_cuda_graph_runner)
        if self.ragged:
            self._states = dict.fromkeys(range(1, widest + 1), own)
        else:
            narrower = sorted(w for w in {*_FIXED_WIDTHS, spec.tuning.gamma} if w < widest)
            self._states = {width: self._build(width) for width in narrower} | {widest: own}
        self.available = list(self._states)

    @contextmanager
    def use(self, width: int) -> Iterator[None]:
        runner = self._runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._states[width]
        try:
            yield
        finally:
            # Prefill graphs were captured on the backend that SGLang built.
            runner.attn_backend, runner.decode_cuda_graph_runner = self._states[self._widest]

    def _build(self, width: int) -> tuple[Any, Any]:
        runner = self._runner
        own_backend, own_workspace = runner.attn_backend, runner.init_new_workspace
        _announce_width(width)
        try:
            backend = runner.attn_backend = runner._get_attention_backend(init_new_workspace=True)
            runner.kv_index_translator.bind_and_verify_backends([backend])
            graphs = None
            if isinstance(runner.decode_cuda_graph_runner, DecodeCudaGraphRunner):
                graphs = type(runner.decode_cuda_graph_runner)(
                    runner,
                    attn_backend=backend,
                    speculative_num_steps=width - 1,
                    speculative_num_draft_tokens=width,
                )
        finally:
            runner.attn_backend, runner.init_new_workspace = own_backend, own_workspace
            _announce_width(self._widest)
        return backend, graphs


def _announce_width(width: int) -> None:
    get_context().override(
        "spectre.widths", speculative_num_steps=width - 1, speculative_num_draft_tokens=width
    )
