"""Placement on GPUs: the fewest that hold the target, and one of its own for each drafter."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from spectre_runtime.deploy.placement import states
from spectre_runtime.deploy.placement.demand import Demand, Placement, chosen_cpus
from spectre_runtime.deploy.placement.gpu_server import (
    LEAST_TOKENS,
    GpuServer,
    Layout,
    guests_of,
    kv_tokens,
)
from spectre_runtime.deploy.placement.layouts import layouts
from spectre_runtime.deploy.placement.max_gamma import NARROW_MAX_GAMMA
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.placement.server_options import TIGHT_LIMITS, USUAL_LIMITS, BatchLimits
from spectre_runtime.deploy.placement.splitting import expert_parallel_size
from spectre_runtime.deploy.units import gib
from spectre_runtime.errors import SpectreError

AMPLE_TOKENS = 24576  # with less, a larger TP size is tried first
AMPLE_REQUESTS = 16  # and so it is with recurrent states for fewer
GUEST_STATE_SHARE = 0.05  # of a GPU, for the states of a drafter beside another model
LONG_CONTEXT = 2**20  # beyond which SGLang's request table takes a large part of a GPU
# A larger prefill chunk or more graphs must leave this share of the KV that fewer would leave.
KEPT_SHARE = 0.8
# SGLang sizes its pool from the memory that is free at that moment, which a neighbour changes as
# it loads. On a shared GPU a cap in tokens decides, and the fraction is set too high to matter.
SHARED_FRACTION = 0.97

_EXCLUSIVE = (
    "A GPU in exclusive mode holds only one. Use --no-draft or --draft-endpoint, add a GPU, "
    "or run `nvidia-smi -c DEFAULT`."
)


def place_on_gpus(node: Node, demand: Demand) -> list[Placement]:
    # A GPU in exclusive mode takes one process, so it can have no guest.
    allowed = [
        layout
        for layout in layouts(node, demand)
        if not any(server.guest and server.gpus[0].exclusive for server in layout)
    ]
    if not allowed:
        raise SpectreError(f"Two models would have to share a GPU. {_EXCLUSIVE}")
    apart = [layout for layout in allowed if not (demand.target and _is_shared(layout[0], layout))]
    goals = list(product((apart, allowed), (AMPLE_TOKENS, LEAST_TOKENS)))
    if demand.target and demand.target.state_bytes:  # requests count for more than a drafter's GPU
        goals.sort(key=lambda goal: -goal[1])
    for tiers in ([USUAL_LIMITS], [USUAL_LIMITS, (TIGHT_LIMITS,)]):
        for candidates, usual in goals:
            for layout in candidates:
                if fitted := _fit(layout, tiers, usual):
                    return [_placement(node, demand, server, fitted) for server in fitted]
    smallest = _with_requests(_with_limits(allowed[-1], TIGHT_LIMITS), 1)
    raise _does_not_fit(node, demand, smallest)


def _fit(layout: Layout, tiers: Sequence[Sequence[BatchLimits]], usual: int) -> Layout | None:
    """Each host and its guests get the same limits, from the first tier with any that fit."""
    fitted = list(layout)
    for host in (server for server in layout if not server.guest):
        group = [host, *guests_of(host, layout)]
        chosen = next(filter(None, (_fit_group(group, tier, usual) for tier in tiers)), None)
        if not chosen:
            return None
        for before, after in zip(group, chosen, strict=True):
            fitted[layout.index(before)] = after
    return fitted


def _fit_group(group: Layout, tier: Sequence[BatchLimits], usual: int) -> Layout | None:
    fitting = [
        tried
        for tried in (_with_most_requests(_with_limits(group, each), usual) for each in tier)
        if _holds_kv(tried, usual)
        and (usual < AMPLE_TOKENS or _has_ample_states(tried[0]))
        # The user's fraction stands even if nothing keeps within it.
        and (tried[0].limits.tight or not tried[0].shortfall())
    ]
    most = max(map(_pool_bytes, fitting), default=0)
    return next((tried for tried in fitting if _pool_bytes(tried) >= KEPT_SHARE * most), None)


def _pool_bytes(group: Layout) -> float:
    """The host's KV and states, on one of its GPUs."""
    host = group[0]
    return kv_tokens(host, group) * host.token_bytes + host.model.state_pool_bytes / host.tp


def _holds_kv(group: Layout, usual: int) -> bool:
    return all(kv_tokens(server, group) >= server.wanted_tokens(usual) for server in group)


def _has_ample_states(host: GpuServer) -> bool:
    model = host.model
    if not (model.requests and model.verify_widths):
        return True
    return model.requests >= AMPLE_REQUESTS or model.is_limited_by_flags


def _with_most_requests(group: Layout, usual: int) -> Layout:
    """Recurrent models get states for as many requests as the host then has KV for."""
    if not any(server.model.state_bytes for server in group):
        return group

    def fits(requests: int) -> bool:
        tried = _with_requests(group, requests)
        tokens = requests * min(states.TOKENS_PER_REQUEST, tried[0].model.context)
        return _holds_kv(tried, usual) and kv_tokens(tried[0], tried) >= tokens

    asked = group[0].model.flags.number("--max-running-requests")
    return _with_requests(group, states.most_requests(fits, asked or states.MOST_REQUESTS))


def _with_requests(group: Layout, requests: int) -> Layout:
    def sized(server: GpuServer) -> GpuServer:
        def is_small(count: int) -> bool:
            pool = states.with_states(server.model, count).state_pool_bytes
            return pool <= GUEST_STATE_SHARE * server.gpus[0].total

        count = states.most_requests(is_small, requests) if server.guest else requests
        return replace(server, model=states.with_states(server.model, count))

    return [sized(server) for server in group]


def _with_limits(layout: Layout, limits: BatchLimits) -> Layout:
    return [replace(server, limits=limits) for server in layout]


def _is_shared(server: GpuServer, layout: Layout) -> bool:
    return any(other is not server and {*other.gpus} & {*server.gpus} for other in layout)


def _placement(node: Node, demand: Demand, server: GpuServer, layout: Layout) -> Placement:
    if demand.target and server is layout[0]:
        cpus = chosen_cpus(node, demand.settings.target_cpus, "--target-cpus")
    else:
        cpus = chosen_cpus(node, demand.settings.draft_cpus, "--draft-cpus")
    shared = _is_shared(server, layout)
    guests = guests_of(server, layout)
    room = kv_tokens(server, layout)
    return Placement(
        device="cuda",
        cpus=cpus,
        gpus=server.gpus,
        tp=server.tp,
        replicas=server.replicas,
        kv_tokens=server.model.pool_tokens or room,
        shared=shared,
        mem_fraction=SHARED_FRACTION if shared else server.fraction_alone(),
        working_bytes=round(max(server.working_bytes(gpu, guests) for gpu in server.gpus)),
        arguments=(*server.options.arguments, *server.model.arguments),
        caution=_caution(server, room) or states.state_caution(server.model),
        may_run_out=bool(_caution(server, room)),
        ep=expert_parallel_size(server.model, server.tp),
        state_requests=server.model.requests,
        state_bytes=server.model.state_pool_bytes,
    )


def _caution(server: GpuServer, room: int) -> str | None:
    name = server.model.name
    if shortfall := server.shortfall():
        return (
            f"--mem-fraction-static {server.user_fraction} leaves {name} about {gib(shortfall)} "
            "less working memory than it may need. If it runs out of memory, lower or drop that."
        )
    if server.limits.tight and not server.guest:
        return (
            f"{name} fits only with less working memory than SGLang would reserve. If it runs "
            "out of memory, lower --max-gamma or --context-length, or give it more GPU memory."
        )
    if (asked := server.model.pool_tokens) and asked > room:
        return (
            f"--max-total-tokens {asked} is more than the {room:,} tokens or so that {name} has "
            "room for. SGLang may make a smaller pool or run out of memory. Lower or drop it."
        )
    return None


def _does_not_fit(node: Node, demand: Demand, widest: Layout) -> SpectreError:
    assumed = f" The GPUs are assumed: {node.assumed}." if node.assumed else ""
    lines = [f"The models do not fit in free GPU memory.{assumed}"]
    for server in widest:
        tokens = server.wanted_tokens(LEAST_TOKENS)
        needed = server.fixed_bytes(server.gpus[0]) + tokens * server.token_bytes
        each = f" on each of {len(server.gpus)} GPUs" if len(server.gpus) > 1 else ""
        pool = server.model.state_pool_bytes
        recurrent = f"{gib(pool)} of recurrent states, " if pool else ""
        lines.append(
            f"  {server.model.name} needs {gib(needed)}{each}: its {gib(server.model.weights)} "
            f"of weights, {recurrent}KV for {tokens:,} tokens and working memory"
        )
    lines += [
        f"  GPU {gpu.label} ({gpu.name}) has {gib(gpu.free)} free of {gib(gpu.total)}"
        for gpu in node.gpus
    ]
    lines += [f"  {why}" for why in node.unusable]
    if demand.drafters and any(gpu.exclusive for gpu in node.gpus):
        lines.append(f"No two models could share a GPU. {_EXCLUSIVE}")
    if (context := widest[0].model.context) > LONG_CONTEXT:
        lines.append(f"Working memory grows with the context of {context:,}: set --context-length.")
    if demand.target and max(demand.target.verify_widths, default=0) > NARROW_MAX_GAMMA:
        lines.append("A lower --max-gamma needs less working memory.")
    lines.append("Free or add GPUs, use a quantised target, or draft elsewhere (--draft-endpoint).")
    return SpectreError("\n".join(lines))
