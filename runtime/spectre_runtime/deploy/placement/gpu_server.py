"""A model's server on its GPUs, and how the servers on one GPU divide its memory.

The first server on a GPU is its host. A drafter that joins it is a guest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from spectre_runtime.deploy.placement.footprint import Footprint
from spectre_runtime.deploy.placement.node import Gpu
from spectre_runtime.deploy.placement.server_options import (
    NO_LIMITS,
    BatchLimits,
    ServerOptions,
    server_options,
)
from spectre_runtime.deploy.placement.working_memory import (
    CUDA_CONTEXT_BYTES,
    least_reserve,
    reserve,
)
from spectre_runtime.deploy.units import GIB

LEAST_TOKENS = 4096  # a smaller KV pool is not worth starting
GUEST_TOKENS = 131072  # the most that a drafter keeps on the target's GPU
# The least working memory in a tight plan, which does without SGLang's reserve.
WORKING_SHARE = 0.10  # of the GPU, for its first model
WORKING_BYTES = int(2.5 * GIB)  # for any model


# Two drafters of one model on one GPU are still two servers, so equality is identity.
@dataclass(frozen=True, eq=False)
class GpuServer:
    model: Footprint
    gpus: tuple[Gpu, ...]
    guest: bool = False
    fraction: float | None = None  # of free memory, for weights and KV, as the user set it
    replicas: int = 1  # which divide `gpus` among them
    limits: BatchLimits = NO_LIMITS

    @property
    def tp(self) -> int:
        return len(self.gpus) // self.replicas

    @cached_property
    def options(self) -> ServerOptions:
        smallest = min(self.gpus, key=lambda gpu: gpu.total)
        return server_options(self.model, smallest, self.tp, self.limits, self.guest)

    @cached_property
    def user_fraction(self) -> float | None:
        """One among SGLang's flags comes later on the command line, and wins."""
        passed_on = float(self.model.flags.text("--mem-fraction-static") or 0)
        return passed_on if 0 < passed_on <= 1 and not self.guest else self.fraction

    def estimate(self, gpu: Gpu) -> float:
        """Its working memory before any floor, and without its CUDA context."""
        # SGLang's one figure for activations suits a large model, and a guest is a small one.
        return reserve(self.model, gpu, self.tp, self.options, by_shape=self.guest)

    def working_bytes(self, gpu: Gpu, guests: Sequence["GpuServer"] = ()) -> float:
        """All but weights and KV. A host makes up what it and its guests lack of SGLang's floor."""
        if self.user_fraction:
            return (1 - self.user_fraction) * gpu.free
        estimate = self.estimate(gpu)
        if self.limits.tight:
            share = 0 if self.guest else WORKING_SHARE * gpu.total
            return max(CUDA_CONTEXT_BYTES + estimate, WORKING_BYTES, share)
        beside = sum(guest.estimate(gpu) for guest in guests if gpu in guest.gpus)
        return CUDA_CONTEXT_BYTES + max(estimate, 0 if self.guest else least_reserve(gpu) - beside)

    def fixed_bytes(self, gpu: Gpu, guests: Sequence["GpuServer"] = ()) -> float:
        held = self.model.weights_per_rank(self.tp) + self.model.state_pool_bytes / self.tp
        return held + self.working_bytes(gpu, guests)

    def shortfall(self) -> float:
        """By how much the user's fraction leaves it less than the estimate."""
        if not self.user_fraction:
            return 0
        return max(0, *(self.estimate(gpu) - self.working_bytes(gpu) for gpu in self.gpus))

    def fraction_alone(self) -> float:
        """SGLang takes its fraction of what is free once the CUDA context exists."""
        return self.user_fraction or min(
            round((gpu.free - self.working_bytes(gpu)) / (gpu.free - CUDA_CONTEXT_BYTES), 3)
            for gpu in self.gpus
        )

    @property
    def token_bytes(self) -> float:
        return self.model.kv_token_per_rank(self.tp)

    def wanted_tokens(self, usual: int) -> int:
        wanted = min(self.model.context, LEAST_TOKENS if self.guest else usual)
        return max(wanted, self.model.required_pool_tokens, self.model.least_pool_tokens)


Layout = list[GpuServer]


def guests_of(host: GpuServer, layout: Layout) -> Layout:
    if host.guest:
        return []
    return [server for server in layout if server.guest and server.gpus[0] in host.gpus]


def kv_tokens(server: GpuServer, layout: Layout) -> int:
    """Models on one GPU get pools of equal length, and its host gets what guests cannot use."""
    lengths = []
    for gpu in server.gpus:
        host, *guests = (other for other in layout if gpu in other.gpus)
        room = gpu.free - host.fixed_bytes(gpu, guests) - sum(g.fixed_bytes(gpu) for g in guests)
        guest_bytes = sum(guest.token_bytes for guest in guests)
        equal = room / (host.token_bytes + guest_bytes)
        beyond_required = room - host.model.required_pool_tokens * host.token_bytes
        for_guests = min(equal, GUEST_TOKENS, beyond_required / guest_bytes) if guests else 0
        for_host = (room - for_guests * guest_bytes) / host.token_bytes
        lengths.append(round(for_host if server is host else for_guests))
    return min(lengths)
