"""SGLang's batches, and what a forward pass returns."""

from dataclasses import Field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from spectre_runtime.engine.sglang_api.described import describes
from spectre_runtime.engine.sglang_api.memory_types import ReqToTokenPool
from spectre_runtime.engine.sglang_api.request_types import MediaInputs, Req


@describes("model_executor.forward_batch_info.ForwardMode")
class ForwardMode(Protocol):
    def is_decode(self) -> bool: ...
    def is_target_verify(self) -> bool: ...


@describes("model_executor.forward_batch_info.CaptureHiddenMode")
class CaptureHiddenMode(Protocol):
    def need_capture(self) -> bool: ...


@describes("sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator")
class Penalizers(Protocol):
    is_required: bool


@describes("sampling.sampling_batch_info.ProcessorEntry")
class LogitProcessorEntry(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    rows: list[int]
    indices: Tensor


@describes("sampling.sampling_batch_info.SamplingBatchInfo", unchecked=("has_penalties",))
class SamplingBatchInfo(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    vocab_size: int
    temperatures: Tensor
    top_ps: Tensor
    top_ks: Tensor
    min_ps: Tensor
    sampling_seed: Tensor | None
    logit_bias: Tensor | None
    grammar_mask: object | None
    penalizer_orchestrator: Penalizers
    acc_additive_penalties: Tensor | None
    acc_scaling_penalties: Tensor | None
    has_penalties: bool  # spectre's own, on the copy that a forward pass gets
    has_custom_logit_processor: bool
    custom_params: list[object] | None
    custom_logit_processor: dict[int, LogitProcessorEntry]

    def apply_logits_bias(self, logits: Tensor) -> None: ...


@describes("managers.schedule_batch.ScheduleBatch")
class ScheduleBatch(Protocol):
    reqs: list[Req]
    forward_mode: ForwardMode
    batch_is_full: bool
    device: str
    model_config: object
    spec_algorithm: object
    req_to_token_pool: ReqToTokenPool
    req_pool_indices: Tensor
    req_pool_indices_cpu: Tensor
    input_ids: Tensor
    out_cache_loc: Tensor
    seq_lens: Tensor
    seq_lens_cpu: Tensor | None
    seq_lens_sum: int
    orig_seq_lens: Tensor
    is_extend_in_batch: bool
    prefix_lens: list[int]
    extend_lens: list[int]
    extend_logprob_start_lens: list[int]
    extend_num_tokens: int
    sampling_info: SamplingBatchInfo
    has_grammar: bool
    multimodal_inputs: list[MediaInputs | None]
    return_logprob: bool
    top_logprobs_nums: list[int] | None
    token_ids_logprobs: list[list[int] | None] | None
    mamba_track_mask: Tensor | None
    mamba_track_indices: Tensor | None
    mamba_track_seqlens: Tensor | None
    spec_info: Any  # one of spectre's own classes, in target/algorithm.py

    def batch_size(self) -> int: ...


@describes("model_executor.forward_batch_info.ForwardBatch", unchecked=("num_padding",))
class ForwardBatch(Protocol):
    forward_mode: ForwardMode
    batch_size: int
    input_embeds: Tensor | None
    replace_embeds: Tensor | None
    req_pool_indices: Tensor
    input_ids: Tensor
    positions: Tensor
    mrope_positions: Tensor  # three rows, in a model with M-RoPE
    lora_ids: list[str | None]
    out_cache_loc: Tensor
    seq_lens: Tensor
    seq_lens_cpu: Tensor
    extend_seq_lens: Tensor
    extend_seq_lens_cpu: list[int]
    extend_prefix_lens_cpu: list[int]
    return_logprob: bool
    is_prefill_only: bool
    capture_hidden_mode: CaptureHiddenMode | None
    spec_info: Any  # as in ScheduleBatch
    num_padding: int  # rows that only fill a graph's batch
    # Which sequences' recurrent states the prefix cache wants a copy of, and in which slots.
    mamba_track_mask: Tensor | None
    mamba_track_indices: Tensor

    def mamba_track_aligned_lens(self) -> Tensor | None: ...


@describes("layers.logits_processor.LogitsProcessorOutput")
class LogitsOutput(Protocol):
    next_token_logits: Tensor
    next_token_logprobs: Tensor
    hidden_states: Tensor | None


@describes("managers.utils.GenerationBatchResult", unchecked=("spectre_drafts",))
class BatchResult(Protocol):
    spectre_drafts: list[list[int]]  # of a round
    logits_output: LogitsOutput
    next_token_ids: Tensor
    accept_lens: Tensor
    new_seq_lens: Tensor
    speculative_num_draft_tokens: int
    next_draft_input: object
    copy_done: "DeviceEvent | None"


class DeviceEvent(Protocol):
    """torch's event, for any device."""

    def record(self) -> None: ...
    def synchronize(self) -> None: ...
