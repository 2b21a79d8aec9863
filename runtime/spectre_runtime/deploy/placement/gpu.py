"""Placement on GPUs: the fewest that hold the target, and one of its own for each drafter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spectre_runtime.deploy.placement.demand import Demand, Placement, check_tp, chosen_cpus
from spectre_runtime.deploy.placement.footprint import Footprint
from spectre_runtime.deploy.placement.node import Gpu, Node
from spectre_runtime.deploy.units import GIB, commas, gib
from spectre_runtime.errors import SpectreError, UsageError

LEAST_TOKENS = 4096  # a smaller KV pool is not worth starting
AMPLE_TOKENS = 32768  # with less, a larger TP size is tried first
GUEST_TOKENS = 131072  # the most that a drafter keeps on the target's GPU
WORKING_SHARE = 0.10  # of a GPU, for activations, graphs and attention workspaces
WORKING_BYTES = int(2.5 * GIB)  # at least; and all that a drafter on a shared GPU gets
# SGLang sizes its pool from the memory that is free at that moment, which a neighbour changes as
# it loads. On a shared GPU a cap in tokens decides, and the fraction is set too high to matter.
SHARED_FRACTION = 0.97


@dataclass(frozen=True)
class Tenant:
    model: Footprint
    gpus: tuple[Gpu, ...]
    guest: bool = False  # a drafter on a GPU that another model was given first
    fraction: float | None = None  # of free memory, for weights and KV, as the user set it

    def working_bytes(self, gpu: Gpu) -> float:
        if self.fraction:
            return (1 - self.fraction) * gpu.free
        return WORKING_BYTES if self.guest else max(WORKING_BYTES, WORKING_SHARE * gpu.total)

    def fixed_bytes(self, gpu: Gpu) -> float:
        return self.model.weights / len(self.gpus) + self.working_bytes(gpu)

    @property
    def token_bytes(self) -> float:
        return self.model.kv_token_per_rank(len(self.gpus))

    def wanted_tokens(self, usual: int) -> int:
        wanted = min(self.model.context, LEAST_TOKENS if self.guest else usual)
        return max(wanted, self.model.required_tokens or 0)


Layout = list[Tenant]


def place_on_gpus(node: Node, demand: Demand) -> list[Placement]:
    layouts = list(_layouts(node, demand))
    apart = [layout for layout in layouts if not _target_is_host(layout, demand)]
    for candidates in (apart, layouts):
        for usual in (AMPLE_TOKENS, LEAST_TOKENS):
            for layout in candidates:
                if all(_kv_tokens(t, layout) >= t.wanted_tokens(usual) for t in layout):
                    return [_placement(node, demand, tenant, layout) for tenant in layout]
    raise _does_not_fit(node, layouts[-1])


def _layouts(node: Node, demand: Demand) -> Iterator[Layout]:
    """By rising TP size: drafters on the spare GPUs, then beside the target."""
    by_room = sorted(node.gpus, key=lambda gpu: -(gpu.free // GIB))
    fixed = _named(node, demand.draft_gpus, "--draft-gpus")
    if len(fixed) > len(demand.drafters):
        raise UsageError(
            "spectre does not support tensor parallelism for a drafter. "
            "Give --draft-gpus at most one GPU for each local drafter."
        )
    for held in _target_choices(node, demand, sorted(by_room, key=fixed.__contains__)):
        spare = [gpu for gpu in by_room if gpu not in held]
        fewer = [spare[:count] for count in range(min(len(spare), len(demand.drafters)), 0, -1)]
        for homes in [fixed] if fixed else [*fewer, held[::-1]] if held else fewer:
            layout = (
                [Tenant(demand.target, held, fraction=demand.mem_fraction)] if demand.target else []
            )
            for number, drafter in enumerate(demand.drafters):
                home = homes[number % len(homes)]
                guest = any(home in tenant.gpus for tenant in layout)
                layout.append(
                    Tenant(drafter, (home,), guest, None if layout else demand.mem_fraction)
                )
            yield layout


def _target_choices(node: Node, demand: Demand, by_preference: list[Gpu]) -> list[tuple[Gpu, ...]]:
    if not demand.target:
        return [()]
    named = _named(node, demand.target_gpus, "--target-gpus")
    if named and demand.tp not in (None, len(named)):
        raise UsageError(f"--tp is {demand.tp}, but --target-gpus names {len(named)}. Drop --tp.")
    tp = len(named) or demand.tp
    whole = [gpu for gpu in named or by_preference if not gpu.is_mig]  # MIG instances cannot join
    if tp:
        check_tp(demand.target, tp)
        if tp > max(len(whole), 1):
            raise UsageError(
                f"Tensor parallelism over {tp} ranks needs {tp} whole GPUs, and there are "
                f"{len(whole)}. Lower --tp, or widen CUDA_VISIBLE_DEVICES."
            )
    if named:
        return [named]
    sizes = [tp] if tp else [n for n in (1, 2, 4, 8, 16) if n <= max(len(whole), 1)]
    return [
        tuple(sorted((whole if size > 1 else by_preference)[:size], key=node.gpus.index))
        for size in sizes
        if demand.target.architecture.splits_across(size)
    ]


def _named(node: Node, numbers: Sequence[int] | None, flag: str) -> tuple[Gpu, ...]:
    if numbers and max(numbers) >= len(node.gpus):
        raise UsageError(
            f"{flag} names GPU {max(numbers)}, and the visible ones are numbered "
            f"{commas(range(len(node.gpus)))}. Numbers count within CUDA_VISIBLE_DEVICES."
        )
    return tuple(node.gpus[number] for number in dict.fromkeys(numbers or ()))


def _target_is_host(layout: Layout, demand: Demand) -> bool:
    return bool(demand.target) and _is_shared(layout[0], layout)


def _is_shared(tenant: Tenant, layout: Layout) -> bool:
    return any(other is not tenant and {*other.gpus} & {*tenant.gpus} for other in layout)


def _kv_tokens(tenant: Tenant, layout: Layout) -> int:
    """Models on one GPU get pools of equal length, and its host gets what guests cannot use."""
    lengths = []
    for gpu in tenant.gpus:
        host, *guests = (other for other in layout if gpu in other.gpus)
        room = gpu.free - sum(other.fixed_bytes(gpu) for other in (host, *guests))
        guest_bytes = sum(guest.token_bytes for guest in guests)
        equal = room / (host.token_bytes + guest_bytes)
        beyond_required = room - (host.model.required_tokens or 0) * host.token_bytes
        for_guests = min(equal, GUEST_TOKENS, beyond_required / guest_bytes) if guests else 0
        for_host = (room - for_guests * guest_bytes) / host.token_bytes
        lengths.append(round(for_host if tenant is host else for_guests))
    return min(lengths)


def _placement(node: Node, demand: Demand, tenant: Tenant, layout: Layout) -> Placement:
    if demand.target and tenant is layout[0]:
        cpus = chosen_cpus(node, demand.target_cpus, "--target-cpus")
    else:
        cpus = chosen_cpus(node, demand.draft_cpus, "--draft-cpus")
    shared = _is_shared(tenant, layout)
    alone = min(1 - tenant.working_bytes(gpu) / gpu.free for gpu in tenant.gpus)
    return Placement(
        device="cuda",
        cpus=cpus,
        gpus=tenant.gpus,
        tp=len(tenant.gpus),
        kv_tokens=_kv_tokens(tenant, layout),
        shared=shared,
        mem_fraction=SHARED_FRACTION if shared else round(alone, 3),
    )


def _does_not_fit(node: Node, widest: Layout) -> SpectreError:
    lines = ["The models do not fit in free GPU memory."]
    for tenant in widest:
        tokens = tenant.wanted_tokens(LEAST_TOKENS)
        needed = tenant.fixed_bytes(tenant.gpus[0]) + tokens * tenant.token_bytes
        each = f" on each of {len(tenant.gpus)} GPUs" if len(tenant.gpus) > 1 else ""
        lines.append(
            f"  {tenant.model.name} needs {gib(needed)}{each}: its {gib(tenant.model.weights)} "
            f"of weights, KV for {tokens:,} tokens and working memory"
        )
    lines += [
        f"  GPU {gpu.mask_entry} ({gpu.name}) has {gib(gpu.free)} free of {gib(gpu.total)}"
        for gpu in node.gpus
    ]
    lines.append("Free or add GPUs, use a quantised target, or draft elsewhere (--draft-endpoint).")
    return SpectreError("\n".join(lines))
