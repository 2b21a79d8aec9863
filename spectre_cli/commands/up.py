"""`spectre up`"""

from typing import Annotated

import typer

from spectre_cli.options import flags
from spectre_cli.options.flags import (
    LINK,
    MODELS,
    PLACEMENT,
    SERVING,
    SPECULATION,
    Switch,
    Value,
    Values,
    flag,
)


def up(
    context: typer.Context,
    target: Annotated[
        Value,
        flag(
            MODELS,
            "MODEL",
            "The model to serve: a hub id, a folder or a short name. Also --model-path.",
        ),
    ] = None,
    draft: Annotated[
        Values,
        flag(
            MODELS,
            "MODEL",
            "A small model with the same tokenizer. May repeat. Default: the family's smallest.",
        ),
    ] = None,
    draft_endpoint: Annotated[
        Values, flag(MODELS, "ADDRESS", "The --listen address of a running drafter. May repeat.")
    ] = None,
    no_draft: Annotated[
        Switch, flag(MODELS, None, "Serve with no drafter, by lookup alone.", "--no-draft")
    ] = None,
    revision: flags.Revision = None,
    draft_revision: Annotated[Value, flag(MODELS, "REV", "The same for --draft.")] = None,
    download_dir: flags.DownloadDir = None,
    profile: flags.Profile = None,
    host: flags.Host = None,
    port: Annotated[
        Value, flag(SERVING, "PORT", "The target's API.", "--port", default=30000)
    ] = None,
    draft_host: Annotated[
        Value,
        flag(
            SERVING,
            "ADDRESS",
            "Where the drafters' own APIs listen.",
            default="--host if you name a drafter or its port, or else 127.0.0.1",
        ),
    ] = None,
    draft_port: Annotated[
        Value, flag(SERVING, "PORT", "The first drafter's own API.", default="the next free one")
    ] = None,
    api_key: flags.ApiKey = None,
    admin_api_key: flags.AdminApiKey = None,
    served_model_name: flags.ServedName = None,
    context_length: flags.ContextLength = None,
    tool_call_parser: flags.ToolCallParser = None,
    reasoning_parser: flags.ReasoningParser = None,
    enable_metrics: flags.EnableMetrics = None,
    target_args: Annotated[
        Values, flag(SERVING, "FLAGS", "Passed on to the target's SGLang server, in quotes.")
    ] = None,
    draft_args: Annotated[
        Values, flag(SERVING, "FLAGS", "Passed on to each drafter's SGLang server.")
    ] = None,
    mode: Annotated[
        Value,
        flag(
            SPECULATION,
            "MODE",
            "auto, hybrid, ordinary, parallel, serial or off.",
            "--mode",
            default="auto",
        ),
    ] = None,
    gamma: Annotated[
        Value,
        flag(
            SPECULATION,
            "N",
            "Tokens verified for each request in a round. Mode auto picks its own.",
            default=4,
        ),
    ] = None,
    max_gamma: Annotated[
        Value,
        flag(
            SPECULATION,
            "N",
            "The widest round that may be used later.",
            default="16, or 8 where GPU memory is short",
        ),
    ] = None,
    compression: Annotated[
        Value,
        flag(
            SPECULATION,
            "WHEN",
            "Shorten long prompts for the drafter: auto, on or off.",
            default="auto",
        ),
    ] = None,
    compression_ratio: Annotated[
        Value, flag(SPECULATION, "P", "The share of a prompt that compression keeps.", default=0.1)
    ] = None,
    branches: Annotated[
        Switch, flag(SPECULATION, None, "Also draft from runner-up tokens.", default="on")
    ] = None,
    remeasure: Annotated[
        Switch,
        flag(SPECULATION, None, "Ignore the costs saved by an earlier start.", "--remeasure"),
    ] = None,
    device: flags.Device = None,
    tp: Annotated[
        Value,
        flag(PLACEMENT, "N", "The target's tensor-parallel size. Also --tensor-parallel-size."),
    ] = None,
    target_gpus: Annotated[
        Value, flag(PLACEMENT, "LIST", "Such as 0,1; counted within CUDA_VISIBLE_DEVICES.")
    ] = None,
    draft_gpus: Annotated[Value, flag(PLACEMENT, "LIST", "One GPU for each drafter.")] = None,
    target_cpus: Annotated[Value, flag(PLACEMENT, "LIST", "Cores, such as 0-3.")] = None,
    draft_cpus: Annotated[Value, flag(PLACEMENT, "LIST", "Cores for the drafters.")] = None,
    mem_fraction_static: flags.MemFraction = None,
    cpu_kernel: flags.CpuKernel = None,
    int8_drafts: flags.Int8Drafts = None,
    fast_paths: flags.FastPaths = None,
    overlap: flags.Overlap = None,
    native_every: flags.NativeEvery = None,
    draft_kv_share: flags.DraftKvShare = None,
    breaker_misses: Annotated[
        Value, flag(LINK, "C_MAX", "Missed replies in a row that open the breaker.", default=3)
    ] = None,
    breaker_rounds: Annotated[
        Value, flag(LINK, "H", "Rounds for which it stays open.", default=32)
    ] = None,
    link_secret_file: flags.LinkSecretFile = None,
    allow_insecure_link: flags.AllowInsecureLink = None,
    drafter_wait: Annotated[
        Value,
        flag(
            LINK,
            "SECONDS",
            "Wait this long for a remote drafter, then serve without it.",
            default=20,
        ),
    ] = None,
    start_timeout: flags.StartTimeout = None,
    drain_timeout: flags.DrainTimeout = None,
    hang_timeout: flags.HangTimeout = None,
    detach: flags.Detach = False,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
    assume_gpus: flags.AssumeGpus = None,
    lookup: Annotated[
        Switch,
        flag(
            SPECULATION,
            None,
            "Also draft from text already seen, in every mode but hybrid and off.",
            default="on",
        ),
    ] = None,
    lookup_across_clients: Annotated[
        Switch,
        flag(
            SPECULATION,
            None,
            "Requests with no cache_salt draft from each other's answers, and so can test guesses "
            "at them. Only for clients that all trust each other.",
            default="off",
        ),
    ] = None,
    dp: Annotated[
        Value,
        flag(PLACEMENT, "N", "Replicas of the target, which share its drafters. Also --dp-size."),
    ] = None,
) -> None:
    """Start a target and its drafters, measure them, and serve until stopped.

    Any other flag of SGLang's goes to the target.

    \b
    spectre up
    spectre up --target Qwen3.5-27B
    spectre up --target Qwen3-32B --draft Qwen3-0.6B
    spectre up --target Qwen3-8B --no-draft
    spectre up --model-path Qwen/Qwen3-32B --tp-size 2 --kv-cache-dtype fp8_e4m3
    spectre up --profile qwen3-235b --dry-run --assume-gpus 8xH200
    spectre up --draft-endpoint tcp://10.0.0.7:30100 --link-secret-file key
    """
    from spectre_cli.deployment.launch import start
    from spectre_cli.options.settings import resolve_up

    resolved = resolve_up(flags.setting_flags(context), profile)
    start(resolved, detach=detach, dry_run=dry_run, as_json=as_json, assume_gpus=assume_gpus)
