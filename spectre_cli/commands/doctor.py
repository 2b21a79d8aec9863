"""`spectre doctor`"""

from typing import Annotated

import typer

from spectre_cli import flags
from spectre_cli.connect import JsonOption
from spectre_cli.flags import MODELS, Value, Values, flag
from spectre_cli.printing import print_json, say, stderr, stdout

_STYLES = {"ok": None, "warning": "yellow", "failed": "bold red"}


def doctor(
    target: Annotated[Value, flag(MODELS, "MODEL", "Check access to this model.")] = None,
    draft: Annotated[Values, flag(MODELS, "MODEL", "Check this drafter against it.")] = None,
    profile: flags.Profile = None,
    quick: Annotated[bool, typer.Option("--quick", help="Skip importing SGLang.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check this machine and installation. Exits with 1 if a check fails.

    \b
    spectre doctor
    spectre doctor --profile qwen3-32b
    """
    from spectre_cli.settings import resolve_up
    from spectre_runtime.deploy.checks import examine
    from spectre_runtime.deploy.placement.node import this_node

    settings = resolve_up({"target": target, "draft": draft}, profile).settings
    findings = []
    for finding in examine(this_node(), settings, with_engine=not quick):
        findings.append(finding)
        text = finding.text.replace("\n", "\n" + " " * 19)
        line = f"{finding.verdict:<8}{finding.check:<11}{text}"
        say(line, _STYLES[finding.verdict], to=stderr if as_json else stdout)
    passed = all(finding.verdict != "failed" for finding in findings)
    if as_json:
        print_json({"passed": passed, "findings": findings})
    raise typer.Exit(0 if passed else 1)
