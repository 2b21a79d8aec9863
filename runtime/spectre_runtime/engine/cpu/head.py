"""What SGLang's draft worker needs of a CPU: attention for its steps, and two kernels."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.arguments import CPU_ATTENTION


class _StepAttention:
    """A backend for each draft step. The last step's token is never fed."""

    def __init__(self, runner: ModelRunner, steps: int) -> None:
        self.attn_backends = [CpuAttention(runner) for _ in range(steps - 1)]

    def init_forward_metadata(self, batch: ForwardBatch) -> None:
        rows, lengths = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        slots = batch.out_cache_loc.view(len(rows), -1)
        for step, backend in enumerate(self.attn_backends):
            backend.prepare(rows, [n + step for n in lengths], [1] * len(rows), slots[:, step])


def _with_our_backend(
    original: Callable[..., Any],
    factory: DraftBackendFactory,
    option: str,
    backends: dict[str, Callable[[], Any]],
    error: str,
    stamps_children: bool = False,
) -> Any:
    def build() -> tuple[str, object]:
        runner, steps = factory.draft_model_runner, factory.speculative_num_steps
        return CPU_ATTENTION, _StepAttention(runner, steps) if stamps_children else CpuAttention(
            runner
        )

    return original(factory, option, backends | {CPU_ATTENTION: build}, error, stamps_children)


def _read_slots(
    _: Callable[..., None],
    rows: torch.Tensor,
    table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    topk: int,
    count: int,
    **unused: None,
) -> None:
    slots.copy_(table[rows[:, None], lengths[:, None] + torch.arange(count)].flatten())


def _gather_rows(
    _: Callable[..., Any], rows: torch.Tensor, *buffers: torch.Tensor | None
) -> list[torch.Tensor | None]:
    return [None if buffer is None else buffer[rows] for buffer in buffers]


HOOKS: Hooks = {
    Seam.CREATE_DRAFT_BACKEND: _with_our_backend,
    Seam.READ_DRAFT_SLOTS: _read_slots,
    Seam.GATHER_HEAD_STATE: _gather_rows,
}
