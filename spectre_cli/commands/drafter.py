"""`spectre drafter`"""

from typing import Any

import typer

from spectre_cli.options import flags
from spectre_runtime.deploy.settings import DrafterSettings


@flags.with_settings(DrafterSettings)
def drafter(
    context: typer.Context,
    *,
    profile: flags.Profile = None,
    config: flags.Config = None,
    detach: flags.Detach = False,
    dry_run: flags.DryRun = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Start a small model that serves its own users and drafts for targets elsewhere.

    Any other flag of SGLang's goes to its server.

    \b
    spectre drafter --model SmolLM2-135M-Instruct
    spectre drafter --model Qwen3-0.6B --listen 0.0.0.0:30100 --link-secret-file key
    """
    from spectre_cli.deployment.launch import start
    from spectre_cli.options.settings import resolve_drafter

    resolved = resolve_drafter(given | {"config": config}, profile, context.args)
    start(resolved, detach=detach, dry_run=dry_run, as_json=as_json)
