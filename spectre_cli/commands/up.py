"""`spectre up`"""

from typing import Any

import typer

from spectre_cli.options import flags
from spectre_runtime.deploy.settings import UpSettings


@flags.with_settings(UpSettings)
def up(
    context: typer.Context,
    *,
    profile: flags.Profile = None,
    config: flags.Config = None,
    assume_gpus: flags.AssumeGpus = None,
    detach: flags.Detach = False,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Start a target and its drafters, measure them, and serve until stopped.

    Any other flag of SGLang's goes to the target.

    \b
    spectre up
    spectre up --target Qwen3.5-27B
    spectre up --target Qwen3-32B --draft Qwen3-0.6B
    spectre up --target Qwen3-8B --no-draft
    spectre up --target Qwen3-8B --head ./eagle3-head
    spectre up --model-path Qwen/Qwen3-32B --tp-size 2 --kv-cache-dtype fp8_e4m3
    spectre up --profile qwen3-235b --dry-run --assume-gpus 8xH200
    spectre up --draft-endpoint tcp://10.0.0.7:30100 --link-secret-file key
    """
    from spectre_cli.deployment.launch import start
    from spectre_cli.options.settings import resolve_up

    resolved = resolve_up(given | {"config": config}, profile, context.args)
    start(resolved, detach=detach, dry_run=dry_run, as_json=as_json, assume_gpus=assume_gpus)
