"""`spectre bench`: one workload in several modes, side by side."""

import inspect
from typing import Any

from spectre_cli.deployment.connect import connect
from spectre_cli.options.bench import BenchOptions
from spectre_cli.options.measure import stop_like_ctrl_c, writable_output


def bench(**flags: Any) -> None:
    """Run a workload in several modes, side by side.

    Modes are switched on the running deployment, and switched back after.
    It exits with 1 if an answer differs from plain decoding's by more than a near tie.
    """
    from spectre_cli.options.workload import read_plan, with_servers
    from spectre_cli.reports.delivery import deliver_bench
    from spectre_cli.reports.workload import print_dry_run

    options = BenchOptions(**flags)
    output = writable_output(options.output, options.dataset, options.trace)
    plan = read_plan(options)
    if options.dry_run:
        print_dry_run(plan, options.num_prompts is not None, options.as_json)
        return
    client = connect(options.url, options.api_key)
    plan = with_servers(plan, options, client.status())
    stop_like_ctrl_c()
    deliver_bench(client, plan, output, options.as_json)


bench.__signature__ = inspect.signature(BenchOptions)  # type: ignore[attr-defined]  # for Typer
