"""SIMULATED decode throughput of each mode over `off`: python -m benchmarks.simulation"""

import msgspec

from benchmarks.simulation.hardware import TARGETS, GpuModel, gpu_pair
from spectre_runtime.tuning import Tuning

BATCHES = (1, 4, 16, 64, 128)
CONTEXTS = (512, 8192)
FIXED = [
    Tuning(mode=mode, gamma=gamma, compression="off")
    for mode in ("serial", "ordinary", "parallel")
    for gamma in (2, 4, 8)
]


def row(model: GpuModel, batch: int, context: int) -> list[str]:
    def rate(tuning: Tuning) -> float:
        # The made-up drafter loses no agreement to compression, so that would flatter it.
        target = gpu_pair(model, msgspec.structs.replace(tuning, compression="off"))
        return target.throughput(batch, context, rounds=max(90, 900 // batch))

    off = rate(Tuning(mode="off"))
    best_rate, best = max(((rate(tuning), tuning) for tuning in FIXED), key=lambda pair: pair[0])
    ratios = [rate(Tuning(mode="hybrid")), best_rate, rate(Tuning(mode="auto"))]
    hybrid, fixed, auto = (f"{ratio / off:.2f}×" for ratio in ratios)
    return [hybrid, f"{fixed} {best.mode} γ={best.gamma}", auto]


def main() -> None:
    print("Simulated, not measured: the real planner and protocol on made-up costs and models.\n")
    print("| Target | Context | Batch | `hybrid` γ=4 | Best fixed | `auto` |\n" + "|---" * 6 + "|")
    for name, model in TARGETS.items():
        for context in CONTEXTS:
            for batch in BATCHES:
                cells = [name, str(context), str(batch), *row(model, batch, context)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
