"""`--dry-run`: the plan, checked by SGLang's own parser, with nothing started."""

from contextlib import nullcontext

from spectre_cli.options.settings import Resolved
from spectre_cli.reports.plan import show_dry_run
from spectre_cli.reports.printing import print_json, stderr
from spectre_runtime.deploy.placement.assumed import assumed_node
from spectre_runtime.deploy.planning.planner import plan_drafter, plan_up
from spectre_runtime.deploy.settings import DrafterSettings, UpSettings


def show_plan(
    resolved: Resolved[UpSettings] | Resolved[DrafterSettings],
    as_json: bool,
    assume_gpus: str | None = None,
) -> None:
    settings = resolved.settings
    with stderr.status("Checking the plan") if stderr.is_terminal else nullcontext():
        if isinstance(settings, UpSettings):
            node = None if assume_gpus is None else assumed_node(assume_gpus, settings)
            plan = plan_up(settings, node, inspect=True).plan
        else:
            plan = plan_drafter(settings, inspect=True).plan
    shown = resolved.shown()
    if plan.max_gamma:  # placement chooses it when the user does not
        shown["max_gamma"]["value"] = plan.max_gamma
    if as_json:
        print_json({"settings": shown, "plan": plan})
    else:
        show_dry_run(plan, shown)
