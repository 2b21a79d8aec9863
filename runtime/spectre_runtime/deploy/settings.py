"""What the user asked for. Each field is a flag, a profile key and a SPECTRE_* variable."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from spectre_runtime.tuning import GAMMA_LIMIT, MIN_GAMMA, Compression, Mode, Tuning
from spectre_runtime.worker_spec import DEFAULT_MAX_GAMMA, CpuKernel

LOOPBACK = "127.0.0.1"
MAX_DRAFTERS = 16
MAX_REPLICAS = 64  # a drafter serves so many targets
DEFAULT_GAMMA = Tuning().gamma

# A description finishes the sentence "Use ...", in the error for a value that does not fit.
Text = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z", description="1 to 4096 characters")]
Texts = Annotated[
    tuple[Text, ...],
    Meta(max_length=MAX_DRAFTERS, description=f"a name, or a list of at most {MAX_DRAFTERS}"),
]
Arguments = Annotated[
    tuple[Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")], ...],
    Meta(description="SGLang's flags, quoted as in a shell"),
]
Key = Annotated[
    str, Meta(pattern=r"\A[!-~]{1,512}\Z", description="1 to 512 ASCII characters, no spaces")
]
ParserName = Annotated[
    str, Meta(pattern=r"\A\w[\w.-]{0,63}\Z", description="auto, off, or one of SGLang's parsers")
]
Port = Annotated[int, Meta(ge=1, le=65535, description="a port from 1 to 65535")]
Count = Annotated[int, Meta(ge=1, le=10**8, description="a whole number from 1 to 100000000")]
Replicas = Annotated[
    int, Meta(ge=1, le=MAX_REPLICAS, description=f"a whole number from 1 to {MAX_REPLICAS}")
]
Width = Annotated[
    int,
    Meta(
        ge=MIN_GAMMA,
        le=GAMMA_LIMIT,
        description=f"a whole number from {MIN_GAMMA} to {GAMMA_LIMIT}",
    ),
]
Share = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")]
Seconds = Annotated[float, Meta(ge=0, le=86400, description="seconds, from 0 to 86400")]
Timeout = Annotated[float, Meta(ge=1, le=86400, description="seconds, from 1 to 86400")]
Indices = Annotated[
    tuple[Annotated[int, Meta(ge=0)], ...],
    Meta(min_length=1, description="a list of numbers such as 0,1 or 0-3"),
]
Device = Literal["auto", "cuda", "cpu"]


class ServerSettings(Struct, frozen=True, kw_only=True):
    """What `up` and `drafter` have in common."""

    host: Text = LOOPBACK
    port: Port = 30000
    api_key: Key | None = None
    admin_api_key: Key | None = None
    served_model_name: Text | None = None
    revision: Text | None = None
    download_dir: Text | None = None
    tool_call_parser: ParserName = "auto"
    reasoning_parser: ParserName = "auto"
    enable_metrics: bool = True
    context_length: Count | None = None
    mem_fraction_static: Share | None = None
    device: Device = "auto"
    draft_gpus: Indices | None = None
    draft_cpus: Indices | None = None
    draft_args: Arguments = ()
    cpu_kernel: CpuKernel = "auto"
    int8_drafts: bool = True
    fast_paths: bool = True
    overlap: bool | None = None  # None: on for a GPU, off for the CPU
    native_every: Count = 10
    draft_kv_share: Share = 0.5
    link_secret_file: Text | None = None
    allow_insecure_link: bool = False
    start_timeout: Timeout = 1800
    drain_timeout: Seconds = 30
    hang_timeout: Timeout = 120


class UpSettings(ServerSettings, frozen=True, kw_only=True):
    target: Text
    draft: Texts = ()
    draft_endpoint: Texts = ()
    no_draft: bool = False
    draft_revision: Text | None = None
    draft_host: Text | None = None
    draft_port: Port | None = None
    mode: Mode = "auto"
    gamma: Width | None = None  # None: DEFAULT_GAMMA, or max_gamma if that is less
    max_gamma: Width | None = None  # None: DEFAULT_MAX_GAMMA, or less where GPU memory is short
    compression: Compression = "auto"
    compression_ratio: Share = 0.1
    branches: bool = True
    lookup: bool = True
    lookup_across_clients: bool = False
    breaker_misses: Count = 3
    breaker_rounds: Count = 32
    tp: Count | None = None
    dp: Replicas | None = None
    target_gpus: Indices | None = None
    target_cpus: Indices | None = None
    target_args: Arguments = ()
    remeasure: bool = False
    drafter_wait: Seconds = 20

    def tuning(self) -> Tuning:
        tuning = Tuning(
            mode=self.mode,
            compression=self.compression,
            compression_ratio=self.compression_ratio,
            branches=self.branches,
            lookup=self.lookup,
        )
        max_gamma = self.max_gamma or DEFAULT_MAX_GAMMA
        return tuning.changed({"gamma": self.gamma or min(DEFAULT_GAMMA, max_gamma)}, max_gamma)


class DrafterSettings(ServerSettings, frozen=True, kw_only=True):
    model: Text
    listen: Text = "tcp://127.0.0.1:30100"
    port: Port = 30001
