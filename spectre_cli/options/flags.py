"""The flags that `up` and `drafter` share.

A setting's flag is taken as text and is None when absent. `settings.py` converts it, as it does
the environment and the profile.
"""

from typing import Annotated, Any

import typer

MODELS = "Models"
SERVING = "Serving"
SPECULATION = "Speculation"
PLACEMENT = "Placement"
LINK = "Shared drafters"
LIFECYCLE = "Lifecycle"

# Keys of the context's `meta`, and of `setting_flags`, for what an SGLang command line adds.
PASSED_ON = "sglang_flags"
SGLANG_MODEL = "sglang_model"

# As vLLM and SGLang spell them. They work as flags and as profile keys.
OTHER_SPELLINGS = {
    "tensor_parallel_size": "tp",
    "tp_size": "tp",
    "data_parallel_size": "dp",
    "dp_size": "dp",
    "max_model_len": "context_length",
    "gpu_memory_utilization": "mem_fraction_static",
}


def flag(panel: str, metavar: str | None, text: str, *names: str, default: object = None) -> Any:
    text = text if default is None else f"{text} Default: {default}."
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def usual_spelling(name: str) -> str:
    """Takes a flag's name without its dashes."""
    key = name.replace("-", "_")
    return OTHER_SPELLINGS.get(key, key).replace("_", "-")


Value = str | None
Values = list[str] | None
Switch = bool | None

Profile = Annotated[Value, flag(MODELS, "NAME|FILE", "A built-in profile or a TOML file.")]
Revision = Annotated[
    Value, flag(MODELS, "REV", "A branch, tag or commit on the hub. Or write ID@REVISION.")
]
DownloadDir = Annotated[
    Value, flag(MODELS, "FOLDER", "Where models from the hub are kept.", default="the hub's cache")
]
Host = Annotated[Value, flag(SERVING, "ADDRESS", "Where the API listens.", default="127.0.0.1")]
ApiKey = Annotated[
    Value, flag(SERVING, "KEY", "Guards every API. SPECTRE_API_KEY keeps it out of shell history.")
]
AdminApiKey = Annotated[
    Value,
    flag(
        SERVING,
        "KEY",
        "Only this key changes things. Or set SPECTRE_ADMIN_API_KEY.",
        default="with --api-key, one that only you can read",
    ),
]
ServedName = Annotated[Value, flag(SERVING, "NAME", "The model's name in the API.")]
ToolCallParser = Annotated[
    Value, flag(SERVING, "NAME", "auto, off, or one of SGLang's.", default="auto")
]
ReasoningParser = Annotated[
    Value, flag(SERVING, "NAME", "auto, off, or one of SGLang's.", default="auto")
]
EnableMetrics = Annotated[
    Switch, flag(SERVING, None, "SGLang's metrics, with latency histograms.", default="on")
]
ContextLength = Annotated[
    Value,
    flag(SERVING, "N", "The longest request, in tokens. Also --max-model-len."),
]
Device = Annotated[Value, flag(PLACEMENT, "KIND", "auto, cuda or cpu.", default="auto")]
MemFraction = Annotated[
    Value, flag(PLACEMENT, "SHARE", "Share of free GPU memory for weights and KV, as in SGLang.")
]
CpuKernel = Annotated[
    Value, flag(PLACEMENT, "KIND", "Matrix kernel: auto, fp16, bf16 or stock.", default="auto")
]
Int8Drafts = Annotated[
    Switch,
    flag(PLACEMENT, None, "On a CPU, draft with an 8-bit copy of the weights.", default="on"),
]
FastPaths = Annotated[
    Switch,
    flag(PLACEMENT, None, "On a GPU, draft in bursts and prepare passes ahead.", default="on"),
]
Overlap = Annotated[
    Switch, flag(PLACEMENT, None, "SGLang's overlap scheduler.", default="on a GPU only")
]
NativeEvery = Annotated[
    Value, flag(LINK, "K", "A drafter's own users get a step after K draft steps.", default=10)
]
DraftKvShare = Annotated[
    Value, flag(LINK, "SHARE", "The most of a drafter's KV that drafts may hold.", default=0.5)
]
LinkSecretFile = Annotated[
    Value,
    flag(LINK, "FILE", "Holds the secret that encrypts the link. Or set SPECTRE_LINK_SECRET."),
]
AllowInsecureLink = Annotated[
    Switch, flag(LINK, None, "Allow TCP beyond loopback with no secret.", "--allow-insecure-link")
]
StartTimeout = Annotated[
    Value, flag(LIFECYCLE, "SECONDS", "Give up on a start that takes longer.", default=1800)
]
DrainTimeout = Annotated[
    Value, flag(LIFECYCLE, "SECONDS", "Time for requests to finish at a stop.", default=30)
]
HangTimeout = Annotated[
    Value,
    flag(
        LIFECYCLE,
        "SECONDS",
        "End or restart a worker with a process that is silent for this long.",
        default=120,
    ),
]
Detach = Annotated[bool, flag(LIFECYCLE, None, "Return once ready.", "--detach", "-d")]
DryRun = Annotated[bool, flag(LIFECYCLE, None, "Print the plan and start nothing.", "--dry-run")]
AssumeGpus = Annotated[
    Value,
    flag(
        PLACEMENT,
        "GPUS",
        "Plan for these GPUs instead of this machine's, such as 2xH100 or 4x48GiB. "
        "`up` takes it only with --dry-run.",
    ),
]
Json = Annotated[bool, flag(LIFECYCLE, None, "Print the result alone, as JSON.", "--json")]


def setting_flags(context: typer.Context) -> dict[str, Any]:
    actions = ("profile", "detach", "dry_run", "assume_gpus", "as_json")
    given = {name: value for name, value in context.params.items() if name not in actions}
    return given | {key: context.meta.get(key) for key in (PASSED_ON, SGLANG_MODEL)}
