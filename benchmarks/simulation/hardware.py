"""Made-up costs, in seconds. The devices' are rooflines from data sheets, not measurements."""

from dataclasses import dataclass
from math import ceil

from benchmarks.simulation.language import MADE_UP, Language, MadeUpDrafter, MadeUpHead
from benchmarks.simulation.network import Drafter, Network
from benchmarks.simulation.overlap import HostCosts, OverlappedTarget
from benchmarks.simulation.target import Target
from spectre_runtime.tuning import Tuning


@dataclass(frozen=True)
class GpuModel:
    weights: float  # to stream them once
    arithmetic: float  # for each token
    kv: float  # to read one token of context

    def seconds(self, requests: int, tokens: int, context: int) -> float:
        matrices = (self.weights**3 + (tokens * self.arithmetic) ** 3) ** (1 / 3)
        return matrices + requests * context * self.kv


# At about 4 TB/s and 600 TFLOP/s for each GPU.
TARGETS = {
    "32B, TP1": GpuModel(weights=0.018, arithmetic=1.1e-4, kv=6.5e-8),
    "235B-A22B, TP8": GpuModel(weights=0.014, arithmetic=5e-5, kv=1.2e-8),
}
SMALL = GpuModel(weights=0.0016, arithmetic=4e-6, kv=2.8e-8)
# What the engine would state of its 112 KiB a token, which is not quite the above.
STATED_KV_READ = 4.6e-8
# Of its agreement, as benchmarks/compression.py measured it: if passages follow the answer, or not.
KEPT_FOLLOWING, KEPT_OTHERWISE = 0.98, 0.85
# One layer of the 32B target, and its vocabulary.
HEAD = GpuModel(weights=7e-4, arithmetic=3e-6, kv=0.0)
# Rounded from benchmarks/host_time.py. The link's, for each way, includes the drafter's host.
HOST = HostCosts(after_pass=2e-4, before_pass=4e-4, each_request=6e-5)
LINK_S = 4e-4


def small_drafter(agreement: float = 0.75, language: Language = MADE_UP) -> MadeUpDrafter:
    def step(tokens: int, context: int) -> float:
        return SMALL.seconds(min(tokens, 256) if tokens <= 512 else 1, tokens, context)

    drafter = MadeUpDrafter(agreement, step, longest_burst=16, language=language)
    drafter.kv_read, drafter.kept = STATED_KV_READ, KEPT_FOLLOWING
    return drafter


def gpu_head(errors: float = 0.0) -> MadeUpHead:
    return MadeUpHead(lambda tokens: HEAD.seconds(1, tokens, 0), errors=errors)


def gpu_pair(
    model: GpuModel,
    tuning: Tuning,
    agreement: float = 0.75,
    shared: bool = False,
    express: bool = True,
    language: Language = MADE_UP,
    max_gamma: int = 8,
    drafts: bool = True,
    head: MadeUpHead | None = None,
    **settings: int,
) -> Target:
    small = small_drafter(agreement, language)
    if shared or tuning.compression_keeps == "ends":
        small.kept = KEPT_OTHERWISE
    network = Network([Drafter(small, shared, express=express)] if drafts else [], latency=LINK_S)
    options = {"language": language, "max_gamma": max_gamma, "head": head}
    return OverlappedTarget(network, model.seconds, tuning, HOST, **options, **settings)


def cpu_pair(
    tuning: Tuning,
    agreement: float = 0.78,
    shared: bool = False,
    language: Language = MADE_UP,
    max_gamma: int = 8,
    drafts: bool = True,
    head: MadeUpHead | None = None,
) -> Target:
    """One core for each model, with a kernel that takes six tokens at a time."""

    def verify(requests: int, tokens: int, _: int) -> float:
        return 0.03 + 0.19 * ceil(tokens / 6) + 0.014 * tokens + 0.006 * requests

    model = MadeUpDrafter(agreement, lambda tokens, _: 0.02 + 0.002 * tokens, language=language)
    network = Network([Drafter(model, shared)] if drafts else [], latency=3e-4)
    return Target(network, verify, tuning, True, language, max_gamma, head=head)
