"""What to tell the user about a flag that SGLang does not have."""

import difflib
from collections.abc import Collection, Iterable

_BY_DEFAULT = "Leave it out: that is the default here."
_USE = "Use {}.".format
VLLM_FLAGS = {
    "--block-size": _USE("--page-size"),
    "--compilation-config": _USE("--enable-torch-compile or --cuda-graph-config"),
    "--disable-log-requests": _BY_DEFAULT,
    "--disable-log-stats": _USE("--no-enable-metrics"),
    "--distributed-executor-backend": "Leave it out: each rank is a process of this machine.",
    "--enable-auto-tool-choice": _BY_DEFAULT,
    "--enable-chunked-prefill": _BY_DEFAULT,
    "--enable-expert-parallel": _USE("--ep-size N"),
    "--enable-log-requests": _USE("--log-requests"),
    "--enable-prefix-caching": _BY_DEFAULT,
    "--enable-prompt-tokens-details": _USE("--enable-cache-report"),
    "--enable-reasoning": _BY_DEFAULT,
    "--enable-sleep-mode": _USE("--enable-memory-saver"),
    "--enforce-eager": _USE("--disable-cuda-graph"),
    "--generation-config": _USE("--sampling-defaults"),
    "--gpu-memory-utilization": _USE("--mem-fraction-static"),
    "--guided-decoding-backend": _USE("--grammar-backend"),
    "--hf-overrides": _USE("--json-model-override-args"),
    "--limit-mm-per-prompt": _USE("--limit-mm-data-per-request"),
    "--max-model-len": _USE("--context-length"),
    "--max-num-batched-tokens": _USE("--chunked-prefill-size"),
    "--max-num-seqs": _USE("--max-running-requests"),
    "--no-enable-chunked-prefill": _USE("--chunked-prefill-size -1"),
    "--no-enable-prefix-caching": _USE("--disable-radix-cache"),
    "--override-generation-config": _USE("--preferred-sampling-params"),
    "--root-path": _USE("--fastapi-root-path"),
    "--rope-scaling": _USE("--json-model-override-args"),
    "--scheduling-policy": _USE("--schedule-policy"),
    "--seed": _USE("--random-seed"),
    "--speculative-config": _USE("--draft MODEL"),
    "--swap-space": "Leave it out: SGLang computes a retracted request again.",
    "--tokenizer": "Put the tokenizer in the model's folder.",
    "--tokenizer-revision": _USE("--revision"),
    "--uvicorn-log-level": _USE("--log-level-http"),
    "-dp": _USE("--dp"),
    "-pp": "spectre does not support pipeline parallelism. Use --tp.",
    "-q": _USE("--quantization"),
    "-tp": _USE("--tp"),
}


def unknown_flag(flag: str, names: Collection[str], own_flags: Iterable[str]) -> str:
    """`names` are those of SGLang's flags."""
    if flag in VLLM_FLAGS:
        return f"{flag} is a flag of vLLM, and not of SGLang. {VLLM_FLAGS[flag]}"
    if longer := [name for name in names if name.startswith(flag)]:
        listed = ", ".join(longer[:6]) + (" or others" if len(longer) > 6 else "")
        return f"{flag} could be {listed}. Write it out."
    known = [*own_flags, *names, *VLLM_FLAGS]
    nearest = difflib.get_close_matches(flag.lower().replace("_", "-"), known, n=1, cutoff=0.7)
    if not nearest:
        hint = "`spectre up --help` and `sglang serve --help` list them."
    elif nearest[0] in VLLM_FLAGS:
        hint = f"It is close to vLLM's {nearest[0]}. {VLLM_FLAGS[nearest[0]]}"
    else:
        hint = f"Did you mean {nearest[0]}?"
    return f"There is no flag {flag:.80}. {hint}"
