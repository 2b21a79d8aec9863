"""Replays recorded answers, with the recorded drafter's guesses, through the real rounds.

SIMULATED speed with and without lookup: python -m benchmarks.simulation.replay
`benchmarks/record_answers.py` makes the recording.
"""

import json
from collections.abc import Callable, Sequence
from math import exp
from pathlib import Path

from benchmarks.simulation.hardware import TARGETS, cpu_pair, gpu_pair
from benchmarks.simulation.language import VOCABULARY, Language
from benchmarks.simulation.target import Target
from spectre_runtime.link.protocol.model import Guess
from spectre_runtime.tuning import GAMMA_LIMIT, Tuning

RECORDING = Path(__file__).with_name("answers.json")
_KEY_TOKENS = 24  # of a prompt's end, which tell the requests apart


class RecordedLanguage(Language):
    """Off the recorded text the drafter's guesses do not matter, as they cannot be accepted."""

    def __init__(self, rows: list[dict]) -> None:
        self._rows = rows

    def next_token(self, tokens: Sequence[int]) -> int:
        row, position = self._place(tokens)
        return row["answer"][position] if position < len(row["answer"]) else 0

    def guess(self, tokens: Sequence[int], agreement: float) -> Guess:
        row, position = self._place(tokens)
        token, logprob = row["drafter"][min(position, len(row["drafter"]) - 1)]
        others = [(token + rank) % VOCABULARY for rank in (1, 2, 3)]  # runners-up are not recorded
        return Guess([token, *others], [exp(logprob), 0.0, 0.0, 0.0])

    def _place(self, tokens: Sequence[int]) -> tuple[dict, int]:
        for row in self._rows:
            end = len(row["prompt"])
            if tokens[max(0, end - _KEY_TOKENS) : end] == row["prompt"][-_KEY_TOKENS:]:
                return row, len(tokens) - end
        return self._rows[0], 0  # a part of a prompt, whose next token nobody asks for


def decode_rate(target: Target, rows: list[dict], at_once: int) -> float:
    """Tokens a second with `at_once` requests running. None may match another's answer."""
    waiting = rows * max(1, 4 * at_once // len(rows))
    started, tokens = target.network.clock, sum(len(row["answer"]) for row in waiting)
    while waiting or target.running:
        while waiting and len(target.running) < at_once:
            row = waiting.pop(0)
            target.admit_prompt(list(row["prompt"]), len(row["answer"]), tenant=len(waiting))
        target.round()
    return tokens / (target.network.clock - started)


PAIRS: dict[str, Callable[..., Target]] = {
    "32B, one GPU": lambda *a, **k: gpu_pair(TARGETS["32B, TP1"], *a, shared=True, **k),
    "32B, two GPUs": lambda *a, **k: gpu_pair(TARGETS["32B, TP1"], *a, **k),
    "CPU, shared cores": lambda *a, **k: cpu_pair(*a, shared=True, **k),
}


def ratios(make: Callable[..., Target], rows: list[dict], at_once: int) -> list[float]:
    def rate(tuning: Tuning, max_gamma: int = GAMMA_LIMIT, drafts: bool = True) -> float:
        target = make(tuning, language=RecordedLanguage(rows), max_gamma=max_gamma, drafts=drafts)
        return decode_rate(target, rows, at_once)

    off, without = rate(Tuning(mode="off")), rate(Tuning(lookup=False), max_gamma=8)
    auto, alone = rate(Tuning()), rate(Tuning(), drafts=False)
    return [without / off, auto / off, auto / without, alone / off]


def main() -> None:
    print("Simulated, not measured: recorded answers on made-up costs, without prefill.\n")
    print("| Pair | Workload | Requests | No lookup | `auto` | Gain | No drafter |")
    print("|---" * 7 + "|")
    for pair, make in PAIRS.items():
        for workload, rows in json.loads(RECORDING.read_text()).items():
            for at_once in (1, 4, 12) if "CPU" in pair else (1, 8, 64):
                figures = (f"{ratio:.2f}×" for ratio in ratios(make, rows, at_once))
                print(f"| {' | '.join([pair, workload, str(at_once), *figures])} |", flush=True)


if __name__ == "__main__":
    main()
