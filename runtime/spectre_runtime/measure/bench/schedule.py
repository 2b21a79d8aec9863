"""The order of a benchmark's runs. Rivals alternate, so that a machine's drift favours none."""

from collections.abc import Sequence
from itertools import pairwise, product

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.cells import CellKey, Turn
from spectre_runtime.measure.bench.plan import Baseline, BenchPlan
from spectre_runtime.measure.bench.variants import Variant
from spectre_runtime.measure.load import Load

Contender = Variant | Baseline


def schedule(
    plan: BenchPlan, native_rates: Sequence[float]
) -> list[tuple[Contender, CellKey, Turn]]:
    runs = []
    for repeat, load in product(range(plan.repeats), plan.loads):
        for part, requests in enumerate(split_requests(load, plan.turns)):
            number = repeat * plan.turns + part
            turn = Turn(repeat, requests, plan.seed + number)
            for qps in native_rates:
                rivals: list[Contender] = [*plan.variants]
                rivals += plan.baselines if qps == native_rates[0] else []
                first = number % len(rivals)
                for rival in rivals[first:] + rivals[:first]:
                    key = CellKey(rival.label, load, qps if isinstance(rival, Variant) else 0.0)
                    runs.append((rival, key, turn))
    return runs


def split_requests(load: Load, turns: int) -> list[range]:
    each = 1 if load.has_arrival_times else load.concurrency
    if turns > 1 and load.requests < turns * each:
        raise UsageError(
            f"{load.requests} prompts do not fill {turns} turns of {load.label}. "
            f"Lower --turns, or raise --num-prompts to {turns * each}."
        )
    edges = [load.requests * turn // turns for turn in range(turns + 1)]
    return [range(start, end) for start, end in pairwise(edges)]
