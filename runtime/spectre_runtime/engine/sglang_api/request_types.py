"""A request, as SGLang's scheduler holds it."""

from collections.abc import Collection, MutableSequence
from typing import Protocol, SupportsInt

from spectre_runtime.engine.sglang_api.described import describes


class Tokenizer(Protocol):
    """One of transformers' tokenizers, to which SGLang has added its stop tokens."""

    eos_token_id: int | None
    additional_stop_token_ids: Collection[int] | None

    def __hash__(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str: ...


@describes("sampling.sampling_params.SamplingParams")
class SamplingParams(Protocol):
    max_new_tokens: int
    min_new_tokens: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    stop_token_ids: Collection[int] | None
    stop_strs: list[str] | None
    stop_regex_strs: list[str] | None


@describes("constrained.base_grammar_backend.BaseGrammarObject")
class Grammar(Protocol):
    def is_terminated(self) -> bool: ...


@describes("managers.schedule_batch.ReqKvInfo")
class ReqKvInfo(Protocol):
    kv_committed_len: int


@describes("observability.req_time_stats.SchedulerReqTimeStats")
class ReqTimeStats(Protocol):
    wait_queue_entry_time: float  # by time.perf_counter


@describes("managers.schedule_batch.MultimodalInputs")
class MediaInputs(Protocol):
    im_token_id: int | None
    video_token_id: int | None
    audio_token_id: int | None
    mrope_position_delta: SupportsInt | None


@describes("managers.schedule_batch.Req", unchecked=("spectre_grammar_just_ended",))
class Req(Protocol):
    rid: str
    cache_salt: str | None
    extra_key: str | None
    lora_id: str | None
    origin_input_ids: MutableSequence[int]
    output_ids: MutableSequence[int]
    output_ids_through_stop: MutableSequence[int]
    full_untruncated_fill_ids: MutableSequence[int]
    extend_end: int
    sampling_params: SamplingParams
    eos_token_ids: Collection[int] | None
    tokenizer: Tokenizer | None
    grammar: Grammar | None
    custom_logit_processor: str | None
    multimodal_inputs: MediaInputs | None
    input_embeds: object | None
    multi_item_delimiter_indices: object | None
    is_prefill_only: bool
    to_finish: object | None  # the reason, once it is to be aborted
    finished_len: int | None
    reasoning_tokens: int
    is_retracted: bool
    spec_num_cap_tokens: int
    kv: ReqKvInfo
    time_stats: ReqTimeStats
    spectre_grammar_just_ended: bool

    def finished(self) -> bool: ...
