"""From a benchmark's options as typed to the parts of its plan."""

from spectre_cli.deployment.connect import base_url
from spectre_cli.options.measure import number_list, split_list
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.cells import Prices
from spectre_runtime.measure.bench.schedule import split_requests
from spectre_runtime.measure.bench.variants import Variant, parse_variant
from spectre_runtime.measure.endpoint import Endpoint, find_endpoint
from spectre_runtime.measure.load import MAX_IN_FLIGHT, MAX_REQUESTS, Load
from spectre_runtime.telemetry.snapshot import Snapshot

FEWEST_DEFAULT_REQUESTS = 4
DEFAULT_ARRIVAL_S = 20


def variants(modes: str) -> list[Variant]:
    parsed = map(parse_variant, split_list("--modes", modes))
    return list({variant.label: variant for variant in parsed}.values())


def loads(
    concurrency: str | None, request_rate: str | None, num_prompts: str | None, turns: int = 1
) -> list[Load]:
    if concurrency is None and request_rate is None:
        concurrency = "1"
    levels = (
        [] if concurrency is None else number_list("--concurrency", concurrency, 1, MAX_IN_FLIGHT)
    )
    rates = [] if request_rate is None else number_list("--request-rate", request_rate, 0.001, 1e3)
    wanted = [2 * level for level in levels] + [round(DEFAULT_ARRIVAL_S * rate) for rate in rates]
    counts = [turns * max(FEWEST_DEFAULT_REQUESTS, count) for count in wanted]
    if num_prompts is not None:
        given = number_list("--num-prompts", num_prompts, 1, MAX_REQUESTS)
        if len(given) not in (1, len(counts)):
            raise UsageError(
                f"--num-prompts has {len(given)} values for {len(counts)} loads. "
                "Give one number, or one for each load."
            )
        counts = given * (len(counts) // len(given))
    result = []
    for level, count in zip(levels, counts, strict=False):
        if count < level:
            raise UsageError(
                f"{count} prompts cannot run {level} at once. Raise --num-prompts to {level}."
            )
        result.append(Load(requests=count, concurrency=level))
    for rate, count in zip(rates, counts[len(levels) :], strict=True):
        result.append(Load(requests=count, rate=rate))
    for load in result:
        split_requests(load, turns)  # refuses too few prompts before any server is needed
    return list(dict.fromkeys(result))


def drafter_endpoints(snapshot: Snapshot, url: str | None, api_key: str | None) -> list[Endpoint]:
    urls = [base_url(url)] if url else [d.url for d in snapshot.drafters if d.url]
    if not urls:
        raise UsageError("The deployment names no drafter's API. Give it with --native-url.")
    return [find_endpoint(each, api_key, key_option="--native-api-key") for each in urls]


def prices(snapshot: Snapshot, target: float | None, draft: float | None) -> Prices | None:
    if target is None or draft is None:
        return None
    gpus = [device for device in snapshot.devices if device.kind == "gpu" and device.roles]
    # On a CPU each model's cores count as a device, as does a drafter on another machine.
    apart = [d for d in snapshot.drafters if not d.shares_device and (not gpus or d.pid is None)]
    return Prices(target, draft, devices=max(1, len(gpus)) + len(apart))
