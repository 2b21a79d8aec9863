"""From settings to a plan. The cheapest checks come first, so a mistake is reported at once."""

import hashlib
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from spectre_runtime.deploy.command import Secrets, WorkerCommand, worker_command
from spectre_runtime.deploy.link import check_listenable, link_address, read_secret
from spectre_runtime.deploy.models.architecture import unsupported_model
from spectre_runtime.deploy.models.files import Model, open_model
from spectre_runtime.deploy.models.vocabulary import check_pair, read_vocabulary
from spectre_runtime.deploy.placement.cpu import place_on_cpu
from spectre_runtime.deploy.placement.demand import Demand, Placement, choose_device
from spectre_runtime.deploy.placement.footprint import footprint
from spectre_runtime.deploy.placement.gpu import place_on_gpus
from spectre_runtime.deploy.placement.node import Node, this_node
from spectre_runtime.deploy.plan import Launch, Plan, WorkerPlan
from spectre_runtime.deploy.ports import http_url, next_free_port, promised_ports, require_port
from spectre_runtime.deploy.runs import new_run_folder, short_name
from spectre_runtime.deploy.settings import DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.support import check_arguments, check_sglang_version
from spectre_runtime.errors import UsageError
from spectre_runtime.telemetry.store import load_costs
from spectre_runtime.worker_spec import DrafterSpec, PlainSpec, TargetSpec


def plan_up(settings: UpSettings, node: Node | None = None) -> Launch:
    check_sglang_version()
    tuning = settings.tuning()
    check_arguments(settings.target_args, "target")
    check_arguments(settings.draft_args, "drafter")
    secrets = Secrets(settings.api_key, read_secret(settings.link_secret_file))
    remote = _remote_drafters(settings, secrets)
    target_port, *draft_ports = _ports(settings)
    node = node or this_node()
    _device(node, settings)  # a missing GPU is reported before the hub is asked anything

    models, fingerprint = read_pair(settings)
    target, *drafters = models
    places = place_pair(node, settings, models)

    run_dir = new_run_folder()
    short_dir = short_name(run_dir)
    local = []
    for number, (model, place) in enumerate(zip(drafters, places[1:], strict=True)):
        name = f"drafter-{number + 1}" if number else "drafter"
        seat = (name, f"ipc://{short_dir}/{name}.sock", draft_ports[number])
        local.append(_drafter(settings, model, place, short_dir, fingerprint, *seat))

    key = _setup_key(node, settings, models, places)
    spec = TargetSpec(
        model=target.name,
        device=places[0].device,
        run_dir=str(short_dir),
        cpu_kernel=settings.cpu_kernel,
        tokenizer_fingerprint=fingerprint,
        draft_endpoints=(*(worker.endpoint for worker in local if worker.endpoint), *remote),
        tuning=tuning,
        max_gamma=settings.max_gamma,
        breaker_misses=settings.breaker_misses,
        breaker_rounds=settings.breaker_rounds,
        costs=None if settings.remeasure else load_costs(key),
    )
    front = WorkerPlan(
        name="target",
        role="target",
        model=target.name,
        served_as=settings.served_model_name or target.name,
        url=http_url(settings.host, target_port),
        placement=places[0],
        command=worker_command(
            spec, target.folder, places[0], settings, port=target_port, extra=settings.target_args
        ),
    )
    plan = Plan(
        run_dir=str(run_dir),
        short_dir=str(short_dir),
        workers=(front, *local),
        remote_drafters=remote,
        tuning=tuning,
        setup_key=key,
        reuses_costs=spec.costs is not None,
        start_timeout=settings.start_timeout,
        drain_timeout=settings.drain_timeout,
        drafter_wait=settings.drafter_wait,
        hang_timeout=settings.hang_timeout,
    )
    return Launch(plan, secrets, tuple(models))


def plan_drafter(settings: DrafterSettings, node: Node | None = None) -> Launch:
    check_sglang_version()
    check_arguments(settings.draft_args, "drafter")
    secrets = Secrets(settings.api_key, read_secret(settings.link_secret_file))
    protected = bool(secrets.link) or settings.allow_insecure_link
    listen = link_address(settings.listen, "--listen", protected=protected)
    taken = promised_ports()
    port = require_port(settings.host, settings.port, taken, "--port")
    check_listenable(listen, taken | {port})

    model = _supported(settings.model)
    fingerprint = read_vocabulary(model).fingerprint()
    node = node or this_node()
    device = choose_device(node, settings.device, bool(settings.draft_gpus))
    demand = Demand(
        target=None,
        drafters=(footprint(model, device, settings.draft_args, settings.context_length),),
        draft_gpus=settings.draft_gpus,
        draft_cpus=settings.draft_cpus,
        mem_fraction=settings.mem_fraction_static,
    )
    (place,) = _place(node, device, demand)
    run_dir = new_run_folder()
    short_dir = short_name(run_dir)
    plan = Plan(
        run_dir=str(run_dir),
        short_dir=str(short_dir),
        workers=(
            _drafter(settings, model, place, short_dir, fingerprint, "drafter", listen, port),
        ),
        start_timeout=settings.start_timeout,
        drain_timeout=settings.drain_timeout,
    )
    return Launch(plan, secrets, (model,))


def plain_command(settings: UpSettings, run_dir: Path) -> WorkerCommand:
    """The target alone with no speculative algorithm, placed as `up` would: the baseline."""
    models, _ = read_pair(settings)
    model, place = models[0], place_pair(this_node(), settings, models)[0]
    spec = PlainSpec(
        model=model.name, device=place.device, run_dir=str(run_dir), cpu_kernel=settings.cpu_kernel
    )
    return worker_command(
        spec, model.folder, place, settings, port=settings.port, extra=settings.target_args
    )


def _drafter(
    settings: ServerSettings,
    model: Model,
    place: Placement,
    run_dir: Path,
    fingerprint: str,
    name: str,
    listen: str,
    port: int,
) -> WorkerPlan:
    alone = isinstance(settings, DrafterSettings)
    spec = DrafterSpec(
        model=model.name,
        device=place.device,
        run_dir=str(run_dir),
        cpu_kernel=settings.cpu_kernel,
        tokenizer_fingerprint=fingerprint,
        listen=listen,
        url=http_url(settings.host, port),
        native_every=settings.native_every,
        draft_kv_share=settings.draft_kv_share,
    )
    return WorkerPlan(
        name=name,
        role="drafter",
        model=model.name,
        served_as=(alone and settings.served_model_name) or model.name,
        url=spec.url,
        endpoint=listen,
        placement=place,
        command=worker_command(
            spec, model.folder, place, settings, port=port, extra=settings.draft_args, front=alone
        ),
    )


def read_pair(settings: UpSettings) -> tuple[list[Model], str]:
    """The target and its local drafters, and the fingerprint of the tokenizer that they share."""
    models = [_supported(name) for name in (settings.target, *settings.draft)]
    vocabulary = read_vocabulary(models[0])
    for drafter in models[1:]:
        check_pair(vocabulary, read_vocabulary(drafter))
    return models, vocabulary.fingerprint()


def _supported(name: str) -> Model:
    model = open_model(name)
    if model.architecture.unsupported:
        raise unsupported_model(model.name, model.architecture.unsupported)
    return model


def _remote_drafters(settings: UpSettings, secrets: Secrets) -> tuple[str, ...]:
    if not settings.draft and not settings.draft_endpoint:
        raise UsageError(
            f"{settings.target} has no drafter. Name a small model of its family with --draft, "
            "or a running `spectre drafter` with --draft-endpoint."
        )
    protected = bool(secrets.link) or settings.allow_insecure_link
    given = settings.draft_endpoint
    return tuple({link_address(a, "--draft-endpoint", protected=protected): 0 for a in given})


def _ports(settings: UpSettings) -> list[int]:
    taken = promised_ports()
    ports = [require_port(settings.host, settings.port, taken, "--port")]
    if settings.draft and settings.draft_port:
        ports += [
            require_port(settings.host, settings.draft_port, {*taken, *ports}, "--draft-port")
        ]
    while len(ports) <= len(settings.draft):
        ports += [next_free_port(settings.host, ports[-1] + 1, {*taken, *ports})]
    return ports


def place_pair(node: Node, settings: UpSettings, models: Sequence[Model]) -> list[Placement]:
    target, *drafters = models
    device = _device(node, settings)
    demand = Demand(
        target=footprint(target, device, settings.target_args, settings.context_length),
        drafters=tuple(footprint(model, device, settings.draft_args) for model in drafters),
        tp=settings.tp,
        target_gpus=settings.target_gpus,
        draft_gpus=settings.draft_gpus,
        target_cpus=settings.target_cpus,
        draft_cpus=settings.draft_cpus,
        mem_fraction=settings.mem_fraction_static,
    )
    return _place(node, device, demand)


def _device(node: Node, settings: UpSettings) -> str:
    return choose_device(node, settings.device, bool(settings.target_gpus or settings.draft_gpus))


def _place(node: Node, device: str, demand: Demand) -> list[Placement]:
    return place_on_gpus(node, demand) if device == "cuda" else place_on_cpu(node, demand)


def _setup_key(
    node: Node, settings: UpSettings, models: Sequence[Model], places: Sequence[Placement]
) -> str:
    """Equal for two starts whose measured costs should be equal."""
    facts = [
        [metadata.version(package) for package in ("spectre-cli", "sglang", "torch")],
        [node.cpu_name, node.driver, os.environ.get("TRITON_INTERPRET")],
        [(str(model.folder), model.architecture, model.stored_bytes) for model in models],
        [(p.cpus, [gpu.name for gpu in p.gpus], p.tp, p.shared) for p in places],
        [settings.target_args, settings.draft_args, settings.draft_endpoint],
        [settings.cpu_kernel, settings.overlap, settings.max_gamma],
    ]
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
