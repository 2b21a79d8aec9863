"""What spectre cannot serve, refused by name before anything starts."""

from collections.abc import Sequence
from importlib import metadata

from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.deploy.sglang_args.names import full_name
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.worker_spec import SGLANG_VERSION

# By feature, its flags. A trailing * stands for any ending.
UNSUPPORTED = {
    "prefill/decode disaggregation": "--disaggregation-* --enable-pdmux --encoder-only",
    "pipeline parallelism": "--pp-size --pipeline-parallel-size",
    "DP attention": "--enable-dp-attention* --attn-dp-size --attention-data-parallel-size",
    "context parallelism": "--attn-cp-size --attention-context-parallel-size --dcp-size "
    "--decode-context-parallel-size --enable-prefill-cp",
    "a server that spans nodes": "--nnodes --use-ray",
    "another speculative algorithm": "--speculative-* --decoupled-spec-*",
    "watermarking": "--enable-watermark --watermark-*",
    "several tokenizer workers": "--tokenizer-worker-num",
    "gRPC": "--grpc-* --smg-grpc-mode",
    "embedding or diffusion models": "--is-embedding --dllm-*",
    "TLS in the worker (end it at a proxy)": "--ssl-*",
}
UNSUPPORTED_IN_DRAFTER = {
    "data parallelism for a drafter": "--dp-size --data-parallel-size",
    "tensor parallelism for a drafter": "--tp-size --tensor-parallel-size",
    "LoRA adapters on a drafter": "--enable-lora* --lora-* --max-lora*",
}
# SGLang refuses these in a server that speculates with a plugin's algorithm, as the target does.
REFUSED_WITH_SPECULATION = {
    "mixed chunks": "--enable-mixed-chunk",
    "LMCache": "--enable-lmcache",
    "unified memory": "--enable-unified-memory",
    "KV sharding": "--enable-kv-cache-sharding",
    "sequence-parallel layer norms": "--enable-layernorm-sp",
    "distributed-weight data parallelism": "--dwdp-size",
    "the weight cache": "--weight-cache-mode",
    "auxiliary hidden states": "--enable-return-aux-hidden-states",
}

# Placement, probes or the pair check depend on these, so they go through spectre's own settings.
MANAGED = {
    "--target or --draft": "--model-path --tokenizer-path",
    "--host": "--host",
    "--port or --draft-port": "--port",
    "--api-key": "--api-key",
    "--device": "--device",
    "--tp": "--tp-size --tensor-parallel-size",
    "--target-gpus or --draft-gpus": "--base-gpu-id --gpu-id-step",
    "--profile": "--config",
}

_SWITCHED_OFF = ("1", "null", "off")  # as in `--pp-size 1` and `--disaggregation-mode null`


def check_sglang_version() -> None:
    try:
        found = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        found = "not installed"
    if found.partition("+")[0] != SGLANG_VERSION:
        raise SpectreError(
            f"spectre hooks into SGLang {SGLANG_VERSION}, and this environment's is {found}. "
            f"Run `pip install sglang=={SGLANG_VERSION}`."
        )


def check_arguments(arguments: Sequence[str], role: str) -> None:
    where = "--target-args" if role == "target" else "--draft-args"
    if arguments and not arguments[0].startswith("--"):
        raise UsageError(f"{where} starts with {arguments[0]!r}. Give SGLang's flags, as --name.")
    unsupported = UNSUPPORTED | (UNSUPPORTED_IN_DRAFTER if role == "drafter" else {})
    for flag, value in flag_values(arguments).items():
        feature = _find(flag, unsupported)
        if feature and (value not in _SWITCHED_OFF or flag.startswith("--spec")):
            raise UsageError(
                f"spectre does not support {feature}. Remove {flag} from the {role}'s flags, "
                "or serve with plain SGLang."
            )
        if not feature and (setting := _find(flag, MANAGED)):
            raise UsageError(
                f"Remove {flag} from the {role}'s flags, and use spectre's own {setting}."
            )
    if role == "target":
        _check_speculation_allows(arguments)
    for flag in flag_values(arguments):
        full_name(flag)


def check_target_kv_dtype(arguments: Sequence[str], capability: int) -> None:
    """SGLang has NVFP4 KV for compute capabilities 10 and 12, and on 10 not for a plugin."""
    if SglangFlags(tuple(arguments)).text("--kv-cache-dtype") == "nvfp4" and capability // 10 != 12:
        raise UsageError(
            "SGLang refuses an NVFP4 KV cache under spectre's speculation, except on GPUs of "
            "compute capability 12. Use --kv-cache-dtype fp8_e4m3."
        )


def _check_speculation_allows(arguments: Sequence[str]) -> None:
    for flag, value in flag_values(arguments).items():
        if (feature := _find(flag, REFUSED_WITH_SPECULATION)) and value not in _SWITCHED_OFF:
            raise _refused_with_speculation(feature, flag)
    if SglangFlags(tuple(arguments)).text("--attention-backend") == "flex_attention":
        raise _refused_with_speculation("FlexAttention", "--attention-backend flex_attention")


def _refused_with_speculation(feature: str, flag: str) -> UsageError:
    return UsageError(
        f"SGLang refuses {feature} under spectre's speculation. Remove {flag} from the "
        "target's flags, or serve with plain SGLang."
    )


def flag_values(arguments: Sequence[str]) -> dict[str, str | None]:
    """Each flag with its first value. As in SGLang, the last mention wins."""
    values: dict[str, str | None] = {}
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            values[flag] = value if equals else None if following.startswith("--") else following
    return values


def _find(flag: str, table: dict[str, str]) -> str | None:
    for name, patterns in table.items():
        for pattern in patterns.split():
            # SGLang accepts any unambiguous start of a flag, such as --pp for --pp-size.
            shortened = len(flag) > 3 and pattern.startswith(flag)
            if shortened or (pattern.endswith("*") and flag.startswith(pattern[:-1])):
                return name
    return None
