"""Puts a round scheduler together, for the engine and for simulations alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from spectre_runtime.link.protocol.breaker import Breaker
from spectre_runtime.link.protocol.latency import DraftLatency
from spectre_runtime.link.protocol.messages import Device, TargetIdentity
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.planner.policy import RoundPolicy
from spectre_runtime.spec.scheduler import RoundScheduler
from spectre_runtime.spec.sources.lookup.source import LookupSource
from spectre_runtime.spec.sources.remote.membership import Connections, Directory, Membership
from spectre_runtime.spec.sources.remote.pool import DrafterPool, Link
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.worker_spec import TargetSpec


@dataclass(frozen=True)
class TargetCapabilities:
    """What the target's model and attention backend can do."""

    device: Device
    vocabulary: int
    widths: Sequence[int]
    ragged: bool
    costs: Costs
    graphs: bool = False
    fallbacks: Sequence[str] = ()  # fast paths that failed their start-up check
    identity: TargetIdentity | None = None  # for its drafters' status


def build_scheduler(
    spec: TargetSpec, capabilities: TargetCapabilities, link: Link, wall_clock: Callable[[], float]
) -> RoundScheduler:
    stats = RoundStats(wall_clock)
    ends = []
    for key, address in enumerate(spec.draft_endpoints):
        end = _new_end(spec, capabilities, stats, key, capabilities.costs.draft_ms)
        end.address = end.endpoint = address
        ends.append(end)
    drafters = DrafterPool(ends, link, capabilities.device, stats)
    policy = RoundPolicy(
        capabilities.widths, capabilities.ragged, capabilities.costs, drafters, stats
    )
    stats.graphs, stats.fallbacks = capabilities.graphs, list(capabilities.fallbacks)
    rounds = RoundScheduler(spec.tuning, drafters, policy, stats)
    rounds.sources.join(LookupSource())
    return rounds


def build_membership(
    spec: TargetSpec,
    capabilities: TargetCapabilities,
    rounds: RoundScheduler,
    directory: Directory,
    connections: Connections,
) -> Membership:
    new_end = partial(_new_end, spec, capabilities, rounds.stats)
    membership = Membership(rounds, directory, connections, new_end)
    membership.apply()
    return membership


def _new_end(
    spec: TargetSpec,
    capabilities: TargetCapabilities,
    stats: RoundStats,
    key: int,
    draft_ms: Mapping[int, float],
) -> TargetEnd:
    end = TargetEnd(
        "drafter" if key == 0 else f"drafter-{key + 1}",
        spec.tokenizer_fingerprint,
        capabilities.vocabulary,
        Breaker(spec.breaker_misses, spec.breaker_rounds),
        DraftLatency({size: ms / 1e3 for size, ms in draft_ms.items()}),
        stats,
    )
    end.target = capabilities.identity
    return end
