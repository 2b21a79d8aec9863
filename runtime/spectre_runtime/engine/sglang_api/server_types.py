"""SGLang's arguments, and the objects of its HTTP process. This module does not import torch."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Protocol

from spectre_runtime.engine.sglang_api.described import describes
from spectre_runtime.engine.sglang_api.request_types import Tokenizer

if TYPE_CHECKING:
    from spectre_runtime.engine.sglang_api.runner_types import ModelConfig


@describes("server_args.ServerArgs")
class ServerArgs(Protocol):
    model_path: str
    tokenizer_path: str | None
    served_model_name: str | None
    revision: str | None
    download_dir: str | None
    device: str
    port: int
    skip_tokenizer_init: bool
    chat_template: str | None
    tool_call_parser: str | None
    reasoning_parser: str | None
    api_key: str | None
    admin_api_key: str | None
    enable_metrics: bool
    disable_hybrid_swa_memory: bool
    enable_hisparse: bool
    enable_two_batch_overlap: bool
    expert_distribution_recorder_mode: str | None

    def url(self) -> str: ...


@describes("managers.tokenizer_manager.TokenizerManager")
class TokenizerManager(Protocol):
    model_config: "ModelConfig"
    tokenizer: Tokenizer | None
    incremental_streaming_output: bool
    rid_to_state: dict[str, object]  # the requests in flight
    is_pause: bool

    def config_value(self, name: str) -> str | None: ...
    def abort_request(self, *, abort_all: bool) -> None: ...
    def _handle_abort_req(self, abort: object) -> None: ...
    def generate_request(self, obj: object, request: None) -> AsyncIterator[dict[str, Any]]: ...


@describes("managers.io_struct.GenerateReqInput")
class RequestInput(Protocol):
    """A client's request, with the values that it sent."""

    sampling_params: dict[str, Any]
    lora_id: object | None
    http_worker_ipc: object | None
    positional_embed_overrides: object | None
    stream: bool
    session_params: dict[str, Any] | None
    input_embeds: list[list[float]] | None
    token_indices_to_pool: list[int] | None
    multi_item_delimiter_indices: list[int] | None
    custom_labels: dict[str, str] | None
    custom_logit_processor: object | None
    return_logprob: bool
    token_ids_logprob: list[int] | None
    top_logprobs_num: int
    logprob_start_len: int

    def contains_mm_input(self) -> bool: ...


@describes("managers.io_struct.ReleaseMemoryOccupationReqInput")
@describes("managers.io_struct.ResumeMemoryOccupationReqInput")
class MemoryRequest(Protocol):
    tags: list[str] | None


@describes("function_call.base_format_detector.BaseFormatDetector")
class ToolCallParser(Protocol):
    def parses_without_tools(self) -> bool: ...
