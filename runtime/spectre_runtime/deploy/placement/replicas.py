"""Placement of a target's data-parallel replicas. SGLang gives them all one pool size."""

from collections.abc import Sequence
from dataclasses import replace

from spectre_runtime.deploy.placement.demand import Demand, Placement, check_tp
from spectre_runtime.deploy.placement.node import Gpu, Node
from spectre_runtime.deploy.placement.splitting import USUAL_TP_SIZES, why_not_split
from spectre_runtime.deploy.settings import MAX_REPLICAS, UpSettings
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.errors import UsageError

REPLICA_FLAGS = ("--dp-size", "--data-parallel-size")


def count_replicas(settings: UpSettings) -> int:
    """By --dp, or by SGLang's own flag among the target's."""
    flags = SglangFlags(settings.target_args)
    if not flags.has(*REPLICA_FLAGS):
        return settings.dp or 1
    passed_on = flags.number(*REPLICA_FLAGS) or 0
    if not 1 <= passed_on <= MAX_REPLICAS:
        raise UsageError(f"--dp-size cannot be that. Use a whole number from 1 to {MAX_REPLICAS}.")
    if settings.dp not in (None, passed_on):
        raise UsageError(f"--dp is {settings.dp}, but --dp-size is {passed_on}. Give it once.")
    return passed_on


def gpus_for_replicas(
    node: Node, demand: Demand, named: tuple[Gpu, ...], by_preference: Sequence[Gpu]
) -> list[tuple[Gpu, ...]]:
    """For each TP size to try, the GPUs of all replicas, the first replica's first."""
    assert demand.target
    replicas = demand.replicas
    if named and (len(named) % replicas or demand.tp not in (None, len(named) // replicas)):
        each = f"--tp {demand.tp}" if demand.tp else "equally many"
        raise UsageError(
            f"--target-gpus names {len(named)}, which does not give {replicas} replicas "
            f"{each} each. Name one GPU for each rank of each replica."
        )
    tp = len(named) // replicas or demand.tp
    whole = [gpu for gpu in named or by_preference if not gpu.is_mig]  # CUDA shows one MIG slice
    if (needed := replicas * (tp or 1)) > len(whole):
        raise UsageError(
            f"{replicas} replicas need {needed} whole GPUs, and there are {len(whole)}. "
            f"Lower --dp{' or --tp' * bool(demand.tp)}, or widen CUDA_VISIBLE_DEVICES."
        )
    sizes = [tp] if tp else [size for size in USUAL_TP_SIZES if size * replicas <= len(whole)]
    if all(why_not_split(demand.target, size) for size in sizes):
        check_tp(demand.target, sizes[-1])
    return [
        named or tuple(sorted(whole[: size * replicas], key=node.gpus.index))
        for size in sizes
        if not why_not_split(demand.target, size)
    ]


def replicated_on_cpu(place: Placement, replicas: int) -> Placement:
    return replace(place, replicas=replicas, host_bytes=replicas * place.host_bytes)
