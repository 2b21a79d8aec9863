"""`spectre profile`: what rounds cost, and which plan is best for each load."""

from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Annotated

from spectre_cli.deployment.connect import (
    ApiKeyOption,
    JsonOption,
    NoDeploymentError,
    UrlOption,
    connect,
)
from spectre_cli.options.measure import (
    DatasetOption,
    ForceOption,
    OutputOption,
    PromptColumnOption,
    number_list,
    option,
    stop_like_ctrl_c,
    writable_output,
)
from spectre_cli.reports.printing import say, stderr
from spectre_runtime.client import Client
from spectre_runtime.errors import UsageError
from spectre_runtime.tuning import GAMMA_LIMIT, MIN_GAMMA

MAX_CONTEXT = 2**20

_sweep = partial(option, "Sweep")
_start = partial(option, "Start a deployment")


def profile(
    batch: Annotated[
        str | None, _sweep("LIST", "Requests at once. Default: 1,4,12; on a GPU 1,8,32,128.")
    ] = None,
    gamma: Annotated[str | None, _sweep("LIST", "Widths. Default: 2,4,8 or the nearest.")] = None,
    context: Annotated[
        str | None,
        _sweep("LIST", "Pad prompts to this many tokens. Default: 0,512; on a GPU 0,2048."),
    ] = None,
    rounds: Annotated[
        int | None, _sweep("N", "For each point. Default: 6; on a GPU 24.", min=1, max=1000)
    ] = None,
    max_tokens: Annotated[
        int, _sweep("N", "The answer length to predict for.", min=1, max=MAX_CONTEXT)
    ] = 128,
    dataset: DatasetOption = None,
    target: Annotated[str | None, _start("MODEL", "As in `spectre up`.")] = None,
    draft: Annotated[list[str] | None, _start("MODEL", "As in `spectre up`.")] = None,
    up_profile: Annotated[
        str | None, _start("NAME|FILE", "As in `spectre up`; holds any other setting.", "--profile")
    ] = None,
    output: OutputOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    as_json: JsonOption = False,
    prompt_column: PromptColumnOption = None,
    force: ForceOption = False,
) -> None:
    """Measure T_D, T_T and L; report r* and the best plan for each batch size.

    It measures the drafter, or without one the head. Other sources are off meanwhile.
    With no deployment running, or with models named, it starts its own.
    The result is saved for the next `spectre up` of the same setup.
    """
    from spectre_cli.reports.delivery import Delivery
    from spectre_cli.reports.profile import print_profile
    from spectre_cli.reports.workload import remark_on_dataset
    from spectre_runtime.measure.dataset import RowSelection, read_dataset
    from spectre_runtime.measure.load import MAX_IN_FLIGHT
    from spectre_runtime.measure.profile.run import Profiler, Sweep

    sweep = Sweep(
        batches=number_list("--batch", batch, 1, MAX_IN_FLIGHT),
        gammas=number_list("--gamma", gamma, MIN_GAMMA, GAMMA_LIMIT),
        contexts=number_list("--context", context, 0, MAX_CONTEXT),
        rounds=rounds,
        output_tokens=max_tokens,
        force=force,
    )
    delivery = Delivery(writable_output(output, dataset), as_json)
    prompts = read_dataset(dataset, RowSelection(prompt_column=prompt_column))
    remark_on_dataset(prompts)
    stop_like_ctrl_c()
    with _deployment(url, api_key, target, draft, up_profile) as client:
        delivery.run(Profiler(client, prompts, sweep, delivery), print_profile)


def _deployment(
    url: str | None,
    api_key: str | None,
    target: str | None,
    draft: list[str] | None,
    up_profile: str | None,
) -> AbstractContextManager[Client]:
    if not (target or draft or up_profile):
        try:
            return closing(connect(url, api_key))
        except NoDeploymentError:
            say("No deployment runs here, so one is started for the sweep.", to=stderr)
    elif url:
        raise UsageError("Give --url for a running deployment or models to start one, not both.")
    from spectre_cli.deployment.launch import temporary_deployment

    return temporary_deployment({"target": target, "draft": draft, "api_key": api_key}, up_profile)
