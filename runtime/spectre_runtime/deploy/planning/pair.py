"""A target with its local drafters: whether they belong together, and where they run."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import partial
from importlib import metadata

import msgspec

from spectre_runtime.deploy.models.architecture import unsupported_model
from spectre_runtime.deploy.models.files import Model, open_model
from spectre_runtime.deploy.models.vocabulary import check_pair, read_vocabulary
from spectre_runtime.deploy.placement.cpu import place_on_cpu
from spectre_runtime.deploy.placement.demand import Demand, Placement, choose_device
from spectre_runtime.deploy.placement.footprint import footprint
from spectre_runtime.deploy.placement.gpu import place_on_gpus
from spectre_runtime.deploy.placement.max_gamma import (
    PlacedPair,
    choose_max_gamma,
    choose_recurrent_max_gamma,
)
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.placement.replicas import count_replicas
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.sglang_args.model_refusals import check_verifies
from spectre_runtime.deploy.sglang_args.refusals import check_target_kv_dtype
from spectre_runtime.errors import UsageError
from spectre_runtime.widths import graph_widths
from spectre_runtime.worker_spec import DEFAULT_MAX_GAMMA

# A setup key holds this for an unset --max-gamma, which was 8 when the first costs were saved.
# Costs are kept by the tokens in a pass, so they hold for any widest round.
_UNSET_MAX_GAMMA_IN_KEY = 8


def read_pair(settings: UpSettings) -> tuple[list[Model], str]:
    """The target and its local drafters, and the fingerprint of the tokenizer that they share."""
    models = [open_supported(settings.target, as_target=True), *map(open_supported, settings.draft)]
    vocabulary = read_vocabulary(models[0])
    for drafter in models[1:]:
        check_pair(vocabulary, read_vocabulary(drafter))
    return models, vocabulary.fingerprint()


def open_supported(name: str, as_target: bool = False) -> Model:
    model = open_model(name)
    shape = model.architecture
    if as_target and shape.refused_family:
        raise UsageError(
            f"{model.name} is {shape.refused_family}, for which SGLang allows only its own "
            "speculative algorithms. Serve it with plain SGLang."
        )
    if shape.unsupported:
        raise unsupported_model(model.name, shape.unsupported)
    if as_target:
        check_verifies(model)
    return model


def place_pair(node: Node, settings: UpSettings, models: Sequence[Model]) -> list[Placement]:
    return place_with_max_gamma(node, settings, models).places


def place_with_max_gamma(node: Node, settings: UpSettings, models: Sequence[Model]) -> PlacedPair:
    place = partial(_place_pair, node, settings, models)
    if settings.max_gamma is None and models[0].architecture.state:
        return choose_recurrent_max_gamma(place, settings.tuning().gamma)
    if settings.max_gamma is None and pair_device(node, settings) == "cuda":
        return choose_max_gamma(place, settings.tuning().gamma)
    max_gamma = settings.max_gamma or DEFAULT_MAX_GAMMA
    return PlacedPair(place(max_gamma), max_gamma)


def _place_pair(
    node: Node, settings: UpSettings, models: Sequence[Model], max_gamma: int
) -> list[Placement]:
    target, *drafters = models
    device = pair_device(node, settings)
    widths = graph_widths(max_gamma, settings.tuning().gamma)
    sized = partial(footprint, device=device, overlap=settings.overlap)
    demand = Demand(
        target=sized(
            target,
            arguments=settings.target_args,
            context_length=settings.context_length,
            verify_widths=widths,
        ),
        drafters=tuple(sized(model, arguments=settings.draft_args) for model in drafters),
        tp=settings.tp,
        target_gpus=settings.target_gpus,
        draft_gpus=settings.draft_gpus,
        target_cpus=settings.target_cpus,
        draft_cpus=settings.draft_cpus,
        mem_fraction=settings.mem_fraction_static,
        int8_drafts=settings.int8_drafts,
        replicas=count_replicas(settings),
    )
    places = place_models(node, device, demand)
    capability = min((gpu.capability for gpu in places[0].gpus), default=0)
    check_target_kv_dtype(settings.target_args, capability)
    return places


def pair_device(node: Node, settings: UpSettings) -> str:
    return choose_device(node, settings.device, bool(settings.target_gpus or settings.draft_gpus))


def place_models(node: Node, device: str, demand: Demand) -> list[Placement]:
    return place_on_gpus(node, demand) if device == "cuda" else place_on_cpu(node, demand)


def setup_key(
    node: Node, settings: UpSettings, models: Sequence[Model], places: Sequence[Placement]
) -> str:
    """Equal for two starts whose measured costs should be equal."""
    facts: list[object] = [
        [metadata.version(package) for package in ("spectre-cli", "sglang", "torch")],
        [node.cpu_name, node.driver, os.environ.get("TRITON_INTERPRET")],
        [(str(model.folder), _shape(model), model.stored_bytes) for model in models],
        [(p.cpus, [gpu.name for gpu in p.gpus], p.tp, p.shared) for p in places],
        [settings.target_args, settings.draft_args, settings.draft_endpoint],
        [settings.cpu_kernel, settings.overlap, settings.max_gamma or _UNSET_MAX_GAMMA_IN_KEY],
    ]
    if not settings.int8_drafts:  # only then, so that saved measurements keep their keys
        facts.append(["no int8 drafts"])
    if not settings.fast_paths:
        facts.append(["no fast paths"])
    if places[0].replicas > 1:
        facts.append(["replicas", places[0].replicas])
    if economies := [place.arguments for place in places if place.arguments]:
        facts.append(economies)
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def _shape(model: Model) -> dict[str, object]:
    """Only the fields without a default, so that a new one keeps saved measurements' keys."""
    required = (field.name for field in fields(model.architecture) if field.default is MISSING)
    return {name: getattr(model.architecture, name) for name in required}
