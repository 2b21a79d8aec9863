"""From settings to a plan. The cheapest checks come first, so a mistake is reported at once."""

from collections.abc import Sequence
from pathlib import Path
from secrets import token_urlsafe

from msgspec.structs import replace

from spectre_runtime.deploy.doctor.toolchain import Toolchain
from spectre_runtime.deploy.models.families import is_auto
from spectre_runtime.deploy.models.files import Model
from spectre_runtime.deploy.models.hub import downloads_in
from spectre_runtime.deploy.models.names import with_revision
from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.deploy.placement.demand import Demand, Placement, choose_device
from spectre_runtime.deploy.placement.footprint import footprint
from spectre_runtime.deploy.placement.node import Node, this_node
from spectre_runtime.deploy.placement.server_options import DECODE_GRAPHS
from spectre_runtime.deploy.planning.command import Secrets, WorkerCommand, worker_command
from spectre_runtime.deploy.planning.idle_settings import idle_settings
from spectre_runtime.deploy.planning.link import check_listenable, link_address, read_secret
from spectre_runtime.deploy.planning.model_choice import choose_models
from spectre_runtime.deploy.planning.pair import (
    open_supported,
    pair_device,
    place_models,
    place_pair,
    place_with_max_gamma,
    read_pair,
    setup_key,
)
from spectre_runtime.deploy.planning.plan import DeploymentPlan, Launch, WorkerPlan
from spectre_runtime.deploy.planning.ports import (
    http_url,
    next_free_port,
    promised_ports,
    require_port,
)
from spectre_runtime.deploy.settings import LOOPBACK, DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.deploy.sglang_args.inspection import inspected, passes_on_flags
from spectre_runtime.deploy.sglang_args.passed_on import take_own_flags
from spectre_runtime.deploy.sglang_args.refusals import check_arguments, check_sglang_version
from spectre_runtime.deploy.supervision.runs import new_run_folder, short_name
from spectre_runtime.errors import UsageError
from spectre_runtime.telemetry.saved_costs.store import load_costs
from spectre_runtime.worker_spec import DEFAULT_MAX_GAMMA, DrafterSpec, PlainSpec, TargetSpec

_NO_GRAPHS = (
    "The target runs without CUDA graphs, which is slower than plain SGLang at small batches. "
    "FlashAttention's graphs would verify it without its attention chunks."
)


def plan_up(settings: UpSettings, node: Node | None = None, inspect: bool | None = None) -> Launch:
    """`inspect`: whether SGLang's parser checks the plan. By default only ahead of a download."""
    check_sglang_version()
    settings, _ = take_own_flags(settings)
    tuning = settings.tuning()
    check_arguments(settings.target_args, "target")
    check_arguments(settings.draft_args, "drafter")
    secrets = _secrets(settings)
    chooses_drafter = any(map(is_auto, settings.draft))
    is_exposed = settings.draft_port or not chooses_drafter
    draft_host = settings.draft_host or (settings.host if is_exposed else LOOPBACK)
    remote = _remote_drafters(settings, secrets)
    is_assumed = node and node.assumed
    target_port, *draft_ports = (
        _assumed_ports(settings) if is_assumed else _ports(settings, draft_host)
    )
    node = node or this_node()
    # A missing GPU or build tool is reported before the hub is asked anything.
    toolchain = _required_toolchain(node, pair_device(node, settings))

    with downloads_in(settings.download_dir):
        settings, no_drafter = choose_models(settings, node)
        models, fingerprint = read_pair(settings)
    target, *drafters = models
    places, max_gamma = place_with_max_gamma(node, settings, models)

    run_dir = new_run_folder()
    short_dir = short_name(run_dir)
    local, of_drafters = [], replace(settings, host=draft_host)
    for number, (model, place) in enumerate(zip(drafters, places[1:], strict=True)):
        name = f"drafter-{number + 1}" if number else "drafter"
        supervised = (name, f"ipc://{short_dir}/{name}.sock", draft_ports[number])
        local.append(
            _drafter(of_drafters, model, place, short_dir, fingerprint, *supervised, toolchain)
        )

    key = setup_key(node, settings, models, places)
    spec = TargetSpec(
        model=target.name,
        device=places[0].device,
        run_dir=str(short_dir),
        cpu_kernel=settings.cpu_kernel,
        fast_paths=settings.fast_paths,
        tokenizer_fingerprint=fingerprint,
        draft_endpoints=(*(worker.endpoint for worker in local if worker.endpoint), *remote),
        url=http_url(settings.host, target_port),
        replicas=places[0].replicas,
        tuning=tuning,
        max_gamma=max_gamma,
        breaker_misses=settings.breaker_misses,
        breaker_rounds=settings.breaker_rounds,
        costs=None if settings.remeasure else load_costs(key),
        lookup_across_clients=settings.lookup_across_clients,
        allow_insecure_link=settings.allow_insecure_link,
    )
    front = WorkerPlan(
        name="target",
        role="target",
        model=target.name,
        revision=target.commit,
        served_as=_served_name(settings.target_args, settings.served_model_name or target.name),
        url=spec.url,
        placement=places[0],
        command=worker_command(
            spec,
            target.folder,
            places[0],
            settings,
            port=target_port,
            extra=settings.target_args,
            toolchain=toolchain,
        ),
    )
    plan = DeploymentPlan(
        run_dir=str(run_dir),
        short_dir=str(short_dir),
        workers=(front, *local),
        remote_drafters=remote,
        drafter_chosen=chooses_drafter and bool(drafters),
        tuning=tuning,
        max_gamma=max_gamma,
        max_gamma_lowered=settings.max_gamma is None and max_gamma < DEFAULT_MAX_GAMMA,
        setup_key=key,
        reuses_costs=spec.costs is not None,
        start_timeout=settings.start_timeout,
        drain_timeout=settings.drain_timeout,
        drafter_wait=settings.drafter_wait,
        hang_timeout=settings.hang_timeout,
        assumed_gpus=node.assumed,
        warnings=(*no_drafter, *_warnings(settings, node, places, toolchain)),
    )
    return _checked(Launch(plan, secrets, tuple(models), toolchain), settings, inspect)


def plan_drafter(
    settings: DrafterSettings, node: Node | None = None, inspect: bool | None = None
) -> Launch:
    check_sglang_version()
    settings, _ = take_own_flags(settings)
    check_arguments(settings.draft_args, "drafter")
    secrets = _secrets(settings)
    protected = bool(secrets.link) or settings.allow_insecure_link
    listen = link_address(settings.listen, "--listen", protected=protected)
    taken = promised_ports()
    port = require_port(settings.host, settings.port, taken, "--port")
    check_listenable(listen, taken | {port})

    with downloads_in(settings.download_dir):
        model = open_supported(with_revision(settings.model, settings.revision, "--revision"))
    fingerprint = read_vocabulary(model).fingerprint()
    node = node or this_node()
    device = choose_device(node, settings.device, bool(settings.draft_gpus))
    toolchain = _required_toolchain(node, device)
    sized = footprint(
        model, device, settings.draft_args, settings.context_length, overlap=settings.overlap
    )
    demand = Demand(
        target=None,
        drafters=(sized,),
        draft_gpus=settings.draft_gpus,
        draft_cpus=settings.draft_cpus,
        mem_fraction=settings.mem_fraction_static,
        int8_drafts=settings.int8_drafts,
    )
    (place,) = place_models(node, device, demand)
    run_dir = new_run_folder()
    short_dir = short_name(run_dir)
    plan = DeploymentPlan(
        run_dir=str(run_dir),
        short_dir=str(short_dir),
        workers=(
            _drafter(
                settings, model, place, short_dir, fingerprint, "drafter", listen, port, toolchain
            ),
        ),
        start_timeout=settings.start_timeout,
        drain_timeout=settings.drain_timeout,
        hang_timeout=settings.hang_timeout,
        warnings=_warnings(settings, node, [place], toolchain),
    )
    return _checked(Launch(plan, secrets, (model,), toolchain), settings, inspect)


def plain_command(settings: UpSettings, run_dir: Path) -> WorkerCommand:
    """The target alone with no speculative algorithm, placed as `up` would: the baseline."""
    settings, _ = take_own_flags(settings)
    node = this_node()
    with downloads_in(settings.download_dir):
        settings, _ = choose_models(settings, node)
        models, _ = read_pair(settings)
    model, place = models[0], place_pair(node, settings, models)[0]
    if toolchain := _required_toolchain(node, place.device):
        toolchain.prepare()
    spec = PlainSpec(
        model=model.name,
        device=place.device,
        run_dir=str(run_dir),
        cpu_kernel=settings.cpu_kernel,
        replicas=place.replicas,
    )
    return worker_command(
        spec,
        model.folder,
        place,
        settings,
        port=settings.port,
        extra=settings.target_args,
        toolchain=toolchain,
    )


def _secrets(settings: ServerSettings) -> Secrets:
    api_key, admin_key = settings.api_key, settings.admin_api_key
    generated = token_urlsafe() if api_key and not admin_key else None
    return Secrets(api_key, read_secret(settings.link_secret_file), admin_key, generated)


def _checked(launch: Launch, settings: ServerSettings, inspect: bool | None) -> Launch:
    if inspect is None:  # with no download, the workers' own parsers answer just as soon
        inspect = passes_on_flags(settings) and any(model.to_download for model in launch.models)
    return inspected(launch, settings) if inspect else launch


def _served_name(arguments: tuple[str, ...], otherwise: str) -> str:
    return SglangFlags(arguments).text("--served-model-name") or otherwise


def _drafter(
    settings: ServerSettings,
    model: Model,
    place: Placement,
    run_dir: Path,
    fingerprint: str,
    name: str,
    listen: str,
    port: int,
    toolchain: Toolchain | None,
) -> WorkerPlan:
    alone = isinstance(settings, DrafterSettings)
    spec = DrafterSpec(
        model=model.name,
        device=place.device,
        run_dir=str(run_dir),
        cpu_kernel=settings.cpu_kernel,
        fast_paths=settings.fast_paths,
        tokenizer_fingerprint=fingerprint,
        listen=listen,
        url=http_url(settings.host, port),
        native_every=settings.native_every,
        draft_kv_share=settings.draft_kv_share,
        int8_drafts=settings.int8_drafts,
    )
    return WorkerPlan(
        name=name,
        role="drafter",
        model=model.name,
        revision=model.commit,
        served_as=_served_name(
            settings.draft_args, (alone and settings.served_model_name) or model.name
        ),
        url=spec.url,
        endpoint=listen,
        placement=place,
        command=worker_command(
            spec,
            model.folder,
            place,
            settings,
            port=port,
            extra=settings.draft_args,
            front=alone,
            toolchain=toolchain,
        ),
    )


def _required_toolchain(node: Node, device: str) -> Toolchain | None:
    if device != "cuda" or not node.toolchain:
        return None
    node.toolchain.require()
    return node.toolchain


def _warnings(
    settings: ServerSettings, node: Node, places: Sequence[Placement], toolchain: Toolchain | None
) -> tuple[str, ...]:
    return (
        *(f"{why}." for why in node.unusable),
        *(toolchain.warnings() if toolchain else ()),
        *(place.caution for place in places if place.caution),
        *(_NO_GRAPHS for place in places if DECODE_GRAPHS in place.arguments),
        *idle_settings(settings, places[0].device),
    )


def _remote_drafters(settings: UpSettings, secrets: Secrets) -> tuple[str, ...]:
    if settings.no_draft and (settings.draft or settings.draft_endpoint):
        raise UsageError("--no-draft does not go with --draft or --draft-endpoint. Drop one.")
    if not (settings.draft or settings.draft_endpoint or settings.no_draft):
        raise UsageError(
            f"{settings.target} has no drafter. Name a small model of its family with --draft, "
            "or a running `spectre drafter` with --draft-endpoint. `--draft auto` chooses one, "
            "and --no-draft serves with lookup alone."
        )
    protected = bool(secrets.link) or settings.allow_insecure_link
    given = settings.draft_endpoint
    return tuple({link_address(a, "--draft-endpoint", protected=protected): 0 for a in given})


def _assumed_ports(settings: UpSettings) -> list[int]:
    """Those that an idle node would give. This machine's addresses and ports do not matter."""
    if settings.draft and settings.draft_port == settings.port:
        raise UsageError(f"--port and --draft-port are both {settings.port}. Change one of them.")
    following = range(settings.draft_port or settings.port + 1, 65536)
    ports = [port for port in following[: len(settings.draft) + 1] if port != settings.port]
    if len(ports) < len(settings.draft):
        raise UsageError("No port is left for a drafter. Name a lower one with --draft-port.")
    return [settings.port, *ports[: len(settings.draft)]]


def _ports(settings: UpSettings, draft_host: str) -> list[int]:
    taken = promised_ports()
    ports = [require_port(settings.host, settings.port, taken, "--port")]
    if settings.draft and settings.draft_port:
        ports += [require_port(draft_host, settings.draft_port, {*taken, *ports}, "--draft-port")]
    while len(ports) <= len(settings.draft):
        ports += [next_free_port(draft_host, ports[-1] + 1, {*taken, *ports})]
    return ports
