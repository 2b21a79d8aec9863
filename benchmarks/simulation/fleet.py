"""SIMULATED: 32 targets on a pool of 8 drafters: python -m benchmarks.simulation.fleet [SEED]...

Drafters drain, others join, and native load moves between them. The yardstick is the best fixed
assignment of each target to one drafter, chosen anew for each phase and with nothing lost to moves.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from random import Random

from benchmarks.simulation.cluster import Cluster, Port
from benchmarks.simulation.hardware import HOST, TARGETS, GpuModel
from benchmarks.simulation.language import plain_answer
from benchmarks.simulation.overlap import OverlappedTarget
from spectre_runtime.estimators.costs import Curve
from spectre_runtime.spec.assembly import build_membership
from spectre_runtime.telemetry.snapshot import Totals
from spectre_runtime.tuning import Tuning

POOL = "tcp://drafters:30100"
Phase = Mapping[str, int]  # native requests, by drafter
PHASES: Sequence[Phase] = (
    {"a": 0, "b": 0, "c": 0, "d": 32, "e": 32, "f": 32, "g": 256, "h": 256},
    {"b": 0, "c": 0, "d": 32, "e": 32, "f": 32, "g": 256},  # two have drained
    {"b": 256, "c": 0, "d": 32, "e": 32, "f": 32, "g": 0, "i": 0, "j": 256},  # and two joined
)
_DNS_DELAY_S = 1.0
_WARM_UP_S = 3.0  # the first second of it is idle
_PROMPT_TOKENS, _ANSWER_TOKENS = (64, 512), (128, 512)


@dataclass(frozen=True)
class Scenario:
    targets: int = 32
    batch: int = 4
    model: GpuModel = TARGETS["32B, TP1"]
    phase_s: float = 5.0
    seed: int = 0
    group_sizes: Sequence[int] = (2, 4, 6, 9, 12)  # that are tried on one drafter


@dataclass
class Outcome:
    rates: list[list[float]] = field(default_factory=list)  # tokens a second, by target and phase
    totals: list[Totals] = field(default_factory=list)

    def of_phase(self, phase: int) -> list[float]:
        return [rates[phase] for rates in self.rates]


class Dns:
    """A target's directory, with one name that the simulation changes."""

    def __init__(self) -> None:
        self.current: Mapping[str, tuple[str, ...]] = {}

    def publish(self, addresses: Iterable[str]) -> None:
        self.current = {POOL: tuple(addresses)}


def simulate(scenario: Scenario, phases: Sequence[Phase], mode: str = "auto") -> Outcome:
    cluster, dns, outcome = Cluster(scenario.targets), Dns(), Outcome()
    marks = [_WARM_UP_S + number * scenario.phase_s for number in range(len(phases) + 1)]
    _enter(cluster, phases[0], 0.0)
    dns.publish(phases[0])
    for phase, time in zip(phases[1:], marks[1:], strict=False):
        cluster.at(time, partial(_enter, cluster, phase, time))
        cluster.at(time + _DNS_DELAY_S, partial(dns.publish, phase))

    def serve(port: Port) -> None:
        tuning = Tuning().changed({"mode": mode, "lookup": False, "compression": "off"}, 8)
        seed = 1000 * scenario.seed + port.number
        target = OverlappedTarget(port, scenario.model.seconds, tuning, HOST, seed=seed)
        counts = _serve(target, port, dns, scenario, marks, Random(seed))
        outcome.rates.append([(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(counts)])
        outcome.totals.append(target.totals)

    cluster.run([partial(serve, port) for port in cluster.ports])
    return outcome


def best_fixed(scenario: Scenario, phase: Phase) -> float:
    """Tokens a second. Drafters with targets of their own are independent, so each runs alone."""
    best = {0: 0.0}  # by targets placed so far
    for native_requests in phase.values():
        rate = _group_rates(scenario, native_requests)
        options: dict[int, list[float]] = {}
        for placed, total in best.items():
            for group in range(min(scenario.targets - placed, rate.sizes[-1]) + 1):
                options.setdefault(placed + group, []).append(total + rate(group))
        best = {placed: max(totals) for placed, totals in options.items()}
    return best[scenario.targets]


def plain_rate(scenario: Scenario) -> float:
    """Of one target."""
    return simulate(_with_targets(scenario, 1), [{}], mode="off").rates[0][0]


@cache
def _group_rates(scenario: Scenario, native_requests: int) -> Curve:
    def rate(size: int) -> float:
        return sum(simulate(_with_targets(scenario, size), [{"a": native_requests}]).of_phase(0))

    return Curve({0: 0.0} | {size: rate(size) for size in scenario.group_sizes})


def _with_targets(scenario: Scenario, targets: int) -> Scenario:
    return Scenario(**vars(scenario) | {"targets": targets})


def _enter(cluster: Cluster, phase: Phase, time: float) -> None:
    for address in [address for address in cluster.drafters if address not in phase]:
        cluster.drain(address, time)
    for address, native_requests in phase.items():
        if address in cluster.drafters:
            cluster.set_native_load(address, native_requests, time)
        else:
            cluster.start_drafter(address, native_requests, time)


def _serve(
    target: OverlappedTarget,
    port: Port,
    dns: Dns,
    scenario: Scenario,
    marks: Sequence[float],
    random: Random,
) -> list[tuple[float, int]]:
    """Keeps the batch full. Returns the time and the tokens so far at each mark."""
    membership = build_membership(target.spec, target.capabilities, target.rounds, dns, port)
    target.idle(0.2 + random.random() / 2)
    counts = []
    for mark in marks:
        while port.clock < mark:
            membership.apply()
            if len(target.running) < scenario.batch:
                prompt, answer = random.randint(*_PROMPT_TOKENS), random.randint(*_ANSWER_TOKENS)
                target.admit(prompt, answer, scenario.model.seconds(1, prompt, 0))
            else:
                target.round()
        requests = [*target.finished, *target.running]
        counts.append((port.clock, sum(len(r.tokens) - r.prompt_len for r in requests)))
    for request in target.finished:
        prompt, answer = request.tokens[: request.prompt_len], request.tokens[request.prompt_len :]
        assert answer == plain_answer(prompt, len(answer)), "an answer has changed"
    return counts


def main() -> None:
    print("Simulated, not measured: the real routing and protocol on made-up costs and models.\n")
    print("| Seed | Phase | Tokens/s | Of the best fixed | Slowest target, over plain | Missed |")
    print("|---" * 6 + "|")
    for seed in map(int, sys.argv[1:] or ["0"]):
        scenario = Scenario(seed=seed)
        outcome, plain = simulate(scenario, PHASES), plain_rate(scenario)
        missed = sum(totals.missed_replies for totals in outcome.totals)
        for number, phase in enumerate(PHASES):
            rates = outcome.of_phase(number)
            share = sum(rates) / best_fixed(scenario, phase)
            cells = f"{sum(rates):,.0f} | {share:.0%} | {min(rates) / plain:.2f}× | {missed}"
            print(f"| {seed} | {number + 1} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
