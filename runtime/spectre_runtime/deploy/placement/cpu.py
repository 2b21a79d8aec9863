"""Placement on the CPU. By default every model gets all the cores, and they take turns."""

from spectre_runtime.deploy.placement.demand import Demand, Placement, check_tp, chosen_cpus
from spectre_runtime.deploy.placement.footprint import Footprint
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.units import GIB, gib
from spectre_runtime.errors import SpectreError, UsageError

TARGET_KV_BYTES = 3_330_000_000  # one full context of the default target, in float32
DRAFTER_KV_BYTES = 1_600_000_000
AMPLE_TOKENS = 32768
SPARE_TOKENS = 256  # beyond a full context, for the drafts under verification
PROCESS_BYTES = 2 * GIB  # a server's processes, before any model


def place_on_cpu(node: Node, demand: Demand) -> list[Placement]:
    target_cpus = chosen_cpus(node, demand.target_cpus, "--target-cpus")
    draft_cpus = chosen_cpus(node, demand.draft_cpus, "--draft-cpus")
    # Fixing one side's cores leaves the rest to the other side.
    if demand.target_cpus and not demand.draft_cpus:
        draft_cpus = _others(node, target_cpus)
    if demand.draft_cpus and not demand.target_cpus:
        target_cpus = _others(node, draft_cpus)
    overlap = bool(demand.target and demand.drafters and set(target_cpus) & set(draft_cpus))
    placements = [
        Placement(
            device="cpu",
            cpus=draft_cpus,
            kv_tokens=_kv_tokens(drafter, DRAFTER_KV_BYTES),
            shared=overlap or len(demand.drafters) > 1,
        )
        for drafter in demand.drafters
    ]
    if demand.target:
        tp = demand.tp or 1
        check_tp(demand.target, tp)
        if tp > len(target_cpus):
            raise UsageError(
                f"--tp {tp} needs a core for each rank, and the target has {len(target_cpus)}. "
                "Lower --tp, or add to --target-cpus."
            )
        tokens = _kv_tokens(demand.target, TARGET_KV_BYTES)
        placements.insert(
            0, Placement(device="cpu", cpus=target_cpus, tp=tp, kv_tokens=tokens, shared=overlap)
        )
    _check_memory(node, demand, placements)
    return placements


def _others(node: Node, taken: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(cpu for cpu in node.cpus if cpu not in taken) or node.cpus


def _kv_tokens(model: Footprint, budget: int) -> int:
    tokens = min(budget // model.kv_token, max(model.context + SPARE_TOKENS, AMPLE_TOKENS))
    return model.pool_tokens or max(tokens, (model.required_tokens or 0) + SPARE_TOKENS)


def _check_memory(node: Node, demand: Demand, placements: list[Placement]) -> None:
    # The pool is made after the float32 weights have been packed to half their size.
    needed = sum(
        PROCESS_BYTES + max(model.weights, model.weights // 2 + place.kv_tokens * model.kv_token)
        for model, place in zip(demand.models, placements, strict=True)
    )
    if needed > node.memory:
        names = " with ".join(model.name for model in demand.models)
        reason = "" if node.gpus else f" No GPU is visible: {node.why_no_gpu}."
        raise SpectreError(
            f"{names} needs about {gib(needed)} on the CPU, and this machine has "
            f"{gib(node.memory)}.{reason} Use a GPU, a smaller model or a shorter --context-length."
        )
