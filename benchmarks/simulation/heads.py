"""SIMULATED: mode `auto` with a head, over a head fixed at three steps.

python -m benchmarks.simulation.heads
"""

import json

from benchmarks.simulation.hardware import TARGETS, gpu_head, gpu_pair
from benchmarks.simulation.replay import RECORDING, RecordedLanguage, decode_rate
from spectre_runtime.tuning import GAMMA_LIMIT, Tuning

# Set so that the fixed head gives one request on the mixed prompts about the 2.36× that
# arXiv 2503.01840 reports for EAGLE-3 in SGLang.
ERRORS = 0.08
THREE_STEPS = Tuning(mode="serial", gamma=4, lookup=False)


def rate(tuning: Tuning, rows: list[dict], at_once: int) -> float:
    head = None if tuning.mode == "off" else gpu_head(ERRORS)
    options = {"language": RecordedLanguage(rows), "max_gamma": GAMMA_LIMIT, "head": head}
    return decode_rate(
        gpu_pair(TARGETS["32B, TP1"], tuning, drafts=False, **options), rows, at_once
    )


def main() -> None:
    print("Simulated, not measured: recorded answers on made-up costs, without prefill.\n")
    print("| Workload | Requests | Three steps | `auto`, no lookup | `auto` | Over three steps |")
    print("|---" * 6 + "|")
    for workload, rows in json.loads(RECORDING.read_text()).items():
        for at_once in (1, 8, 64):
            tunings = Tuning(mode="off"), THREE_STEPS, Tuning(lookup=False), Tuning()
            off, fixed, alone, auto = (rate(tuning, rows, at_once) for tuning in tunings)
            ratios = (f"{r:.2f}×" for r in (fixed / off, alone / off, auto / off, auto / fixed))
            print(f"| {' | '.join([workload, str(at_once), *ratios])} |", flush=True)


if __name__ == "__main__":
    main()
