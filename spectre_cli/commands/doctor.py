"""`spectre doctor`"""

from typing import Annotated

import typer

from spectre_cli.deployment.connect import JsonOption
from spectre_cli.options import flags
from spectre_cli.options.flags import MODELS, PLACEMENT, SERVING, Value, Values, flag
from spectre_cli.reports.printing import print_json, say, stderr, stdout

_STYLES = {"ok": None, "warning": "yellow", "failed": "bold red"}


def doctor(
    target: Annotated[Value, flag(MODELS, "MODEL", "Check access to this model.")] = None,
    draft: Annotated[Values, flag(MODELS, "MODEL", "Check this drafter against it.")] = None,
    revision: flags.Revision = None,
    draft_revision: Annotated[Value, flag(MODELS, "REV", "The same for --draft.")] = None,
    download_dir: flags.DownloadDir = None,
    profile: flags.Profile = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Skip the checks of SGLang itself.")
    ] = False,
    as_json: JsonOption = False,
    assume_gpus: flags.AssumeGpus = None,
    tp: Annotated[Value, flag(PLACEMENT, "N", "Check this tensor-parallel size.")] = None,
    context_length: flags.ContextLength = None,
    target_args: Annotated[
        Values, flag(SERVING, "FLAGS", "Check these flags for the target's SGLang server.")
    ] = None,
    draft_args: Annotated[Values, flag(SERVING, "FLAGS", "The same for each drafter.")] = None,
) -> None:
    """Check this machine and installation. Exits with 1 if a check fails.

    \b
    spectre doctor
    spectre doctor --profile qwen3-32b
    spectre doctor --profile qwen3-32b --assume-gpus 2xH100
    """
    from spectre_cli.options.settings import resolve_up
    from spectre_runtime.deploy.doctor.checks import examine
    from spectre_runtime.deploy.placement.assumed import assumed_node
    from spectre_runtime.deploy.placement.node import this_node

    given = {"target": target, "draft": draft, "tp": tp, "context_length": context_length}
    given |= {"target_args": target_args, "draft_args": draft_args}
    given |= {"revision": revision, "draft_revision": draft_revision, "download_dir": download_dir}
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
