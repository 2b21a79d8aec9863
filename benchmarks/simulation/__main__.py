"""SIMULATED decode throughput over `off`: python -m benchmarks.simulation [CONTEXT [BATCH]...]"""

import sys

from benchmarks.simulation.hardware import TARGETS, GpuModel, gpu_pair
from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.tuning import Tuning

BATCHES = (1, 4, 16, 32, 64, 128)
CONTEXTS = (512, 8192)


def fixed_settings(context: int) -> list[Tuning]:
    return [
        Tuning(mode=mode, gamma=gamma, compression=compression)
        for mode in ("serial", "ordinary", "parallel")
        for gamma in (2, 3, 4, 5, 6, 8)
        for compression in (("off", "on") if context > SHORT_PROMPT else ("off",))
    ]


def row(model: GpuModel, batch: int, context: int) -> list[str]:
    def rate(tuning: Tuning) -> float:
        return gpu_pair(model, tuning).throughput(batch, context, rounds=max(90, 900 // batch))

    off = rate(Tuning(mode="off"))
    rates = {tuning: rate(tuning) for tuning in fixed_settings(context)}
    best = max(rates, key=rates.__getitem__)
    ratios = [rate(Tuning(mode="hybrid")), rates[best], rate(Tuning())]
    hybrid, fixed, auto = (f"{ratio / off:.2f}×" for ratio in ratios)
    setting = f"{best.mode} γ={best.gamma}" + " compressed" * (best.compression == "on")
    return [hybrid, f"{fixed} {setting}", auto]


def main() -> None:
    numbers = list(map(int, sys.argv[1:]))
    print("Simulated, not measured: the real planner and protocol on made-up costs and models.\n")
    print("| Target | Context | Batch | `hybrid` γ=4 | Best fixed | `auto` |\n" + "|---" * 6 + "|")
    for name, model in TARGETS.items():
        for context in numbers[:1] or CONTEXTS:
            for batch in numbers[1:] or BATCHES:
                cells = [name, str(context), str(batch), *row(model, batch, context)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
