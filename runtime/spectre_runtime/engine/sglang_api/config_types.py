"""The groups of settings that SGLang resolves from its arguments."""

from typing import Protocol

from spectre_runtime.engine.sglang_api.described import describes
from spectre_runtime.engine.sglang_api.runner_types import RankGroup


@describes("arg_groups.fields.exec_.ExecKernel")
class KernelConfig(Protocol):
    attention_backend: str
    grammar_backend: str


@describes("arg_groups.fields.exec_.ExecGraph")
class GraphConfig(Protocol):
    disable_cuda_graph_padding: bool


@describes("arg_groups.fields.exec_.ExecFeatures")
class FeatureConfig(Protocol):
    enable_custom_logit_processor: bool


@describes("arg_groups.fields.exec_.ExecMamba")
class MambaConfig(Protocol):
    enable_mamba_extra_buffer: bool  # requests keep checkpoints for the prefix cache


class ExecConfig(Protocol):
    mamba: MambaConfig
    kernel: KernelConfig
    graph: GraphConfig
    features: FeatureConfig


@describes("arg_groups.fields.spec.Spec")
class SpecConfig(Protocol):
    speculative_num_steps: int
    speculative_num_draft_tokens: int


@describes("arg_groups.fields.serving.Serving")
class ServingConfig(Protocol):
    host: str
    port: int
    enable_streaming_session: bool
    skip_tokenizer_init: bool
    tokenizer_path: str
    tokenizer_mode: str
    tokenizer_backend: str


@describes("arg_groups.fields.model.Model")
class ModelSourceConfig(Protocol):
    trust_remote_code: bool
    revision: str | None


@describes("arg_groups.fields.memory.Memory")
class MemoryConfig(Protocol):
    disable_radix_cache: bool


@describes("arg_groups.fields.observability.Observability")
class ObservabilityConfig(Protocol):
    enable_metrics: bool
    tokenizer_metrics_allowed_custom_labels: list[str] | None


@describes("arg_groups.fields.parallel.Parallel")
class ParallelContext(Protocol):
    tp_size: int
    tp_rank: int
    dp_size: int
    dp_rank: int | None
    tp_group: RankGroup


@describes("runtime_context.RuntimeContext")
class RuntimeContext(Protocol):
    def override(self, source: str, **fields: object) -> None: ...
