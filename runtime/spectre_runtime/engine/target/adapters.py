"""LoRA adapters on the target. SGLang applies them; this makes it do so for rounds of any width."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from spectre_runtime.engine.sglang_api.seams import Hooks, Seam

# What the chunked and Triton backends make for one set of graphs.
_GRAPH_BUFFERS = {
    "cuda_graph_batch_info",
    "cuda_graph_sgemm_batch_info",
    "decode_cuda_graph_batch_info",
}


class _GraphRouting(NamedTuple):
    """The buffers from which one width's graphs read each token's adapter."""

    max_batch_size: int
    buffers: dict[str, object]


# SGLang keeps only those of the graphs that it captured last. A process has one manager.
_routing_by_width: dict[int, _GraphRouting] = {}


def _remember_routing(
    original: Callable[..., None],
    manager: LoRAManager,
    max_bs_in_cuda_graph: int,
    num_tokens_per_req: int,
) -> None:
    original(manager, max_bs_in_cuda_graph, num_tokens_per_req)
    buffers = {k: v for k, v in vars(manager.lora_backend).items() if k in _GRAPH_BUFFERS}
    _routing_by_width[num_tokens_per_req] = _GraphRouting(max_bs_in_cuda_graph, buffers)


def _prepare(original: Callable[..., None], manager: LoRAManager, batch: ForwardBatch) -> None:
    if not batch.lora_ids:  # a private batch, which has no requests
        # Under an adapter, the start-up check would see graphs that route tokens wrongly.
        adapter = next(iter(manager.lora_refs), None)
        manager.fetch_new_loras({adapter})
        batch.lora_ids = [adapter] * batch.batch_size
    if batch.forward_mode.is_target_verify() and (
        routing := _routing_by_width.get(batch.spec_info.draft_token_num)
    ):
        manager.max_bs_in_decode_cuda_graph = routing.max_batch_size
        vars(manager.lora_backend).update(routing.buffers)
    original(manager, batch)


def _keep_expert_buffers(*_: Any) -> bool:
    """SGLang would replace them with smaller ones, while a wider width's graphs still use them."""
    return False


def _allow_adapters(*_: Any) -> None:
    """SGLang lists its own algorithms that may use adapters, and refuses any other."""


HOOKS: Hooks = {
    Seam.LORA_SPECULATION_CHECK: _allow_adapters,
    Seam.LORA_GRAPH_BUFFERS: _remember_routing,
    Seam.LORA_SHRINK_EXPERT_BUFFERS: _keep_expert_buffers,
    Seam.LORA_PREPARE_BATCH: _prepare,
}
