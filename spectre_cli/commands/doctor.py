"""`spectre doctor`"""

from typing import Annotated, Any

import typer

from spectre_cli.deployment.connect import JsonOption
from spectre_cli.options import flags
from spectre_cli.reports.printing import print_json, say, stderr, stdout
from spectre_runtime.deploy.settings import UpSettings

_STYLES = {"ok": None, "warning": "yellow", "failed": "bold red"}


@flags.with_settings(
    UpSettings,
    *("target", "draft", "head", "revision", "draft_revision", "download_dir"),
    *("tp", "context_length", "target_args", "draft_args"),
)
def doctor(
    _: typer.Context,
    *,
    profile: flags.Profile = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Skip the checks of SGLang itself.")
    ] = False,
    as_json: JsonOption = False,
    assume_gpus: flags.AssumeGpus = None,
    **given: Any,
) -> None:
    """Check this machine, the installation and a plan of `up`. Exits with 1 if a check fails.

    \b
    spectre doctor
    spectre doctor --profile qwen3-32b
    spectre doctor --profile qwen3-32b --assume-gpus 2xH100
    """
    from spectre_cli.options.settings import resolve_up
    from spectre_runtime.deploy.doctor.checks import examine
    from spectre_runtime.deploy.placement.assumed import assumed_node
    from spectre_runtime.deploy.placement.node import this_node

    settings = resolve_up(given, profile).settings
    node = this_node() if assume_gpus is None else assumed_node(assume_gpus, settings)
    findings = []
    for finding in examine(node, settings, with_engine=not quick):
        findings.append(finding)
        text = finding.text.replace("\n", "\n" + " " * 19)
        line = f"{finding.verdict:<8}{finding.check:<11}{text}"
        say(line, _STYLES[finding.verdict], to=stderr if as_json else stdout)
    passed = all(finding.verdict != "failed" for finding in findings)
    if as_json:
        print_json({"passed": passed, "findings": findings})
    raise typer.Exit(0 if passed else 1)
