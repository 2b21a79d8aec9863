"""Spectre's bookkeeping in a round against SGLang's scheduler, on tiny models.

Run from the checkout: python -m benchmarks.host_time
"""

import tempfile

from tests.servers.harness import ONE_CORE_EACH, Deployment, deployment, eventually
from tests.servers.reference import random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

ROUNDS = 30
CASES = [(32, 16), (64, 16), (128, 16), (128, 1000)]  # batch and prompt length


def milliseconds_a_round(pair: Deployment, batch: int, length: int) -> tuple[float, float]:
    def after(rounds: int):
        def reached():
            status = pair.status()
            recent = status.recent_rounds[-rounds:]
            full = len(recent) == rounds and all(done.batch == batch for done in recent)
            return status.totals if full and recent[0].number > start else None

        return eventually(reached, "a full batch is running", timeout_s=400, every_s=0.5)

    start = sum(pair.status().totals.rounds.values())
    prompts = random_prompts(batch, length, below=SHORT_VOCABULARY)
    with pair.complete(prompts, 900, {"ignore_eos": True}, stream=True):
        first, last = after(15), after(15 + ROUNDS)
    pair.await_empty_kv()
    rounds = sum(last.rounds.values()) - sum(first.rounds.values())
    own = last.seconds.bookkeeping - first.seconds.bookkeeping
    return own / rounds * 1e3, (last.seconds.scheduler - first.seconds.scheduler) / rounds * 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = tiny_pair(folder, vocabulary=SHORT_VOCABULARY)
        pool = "--max-total-tokens 600000"
        flags = ["--target", target, "--draft", drafter]
        flags += ["--target-args", pool, "--draft-args", pool]
        with deployment(*flags, *ONE_CORE_EACH, "--compression", "off") as pair:
            print(
                "| Mode | Batch | Prompt | spectre, ms | SGLang's scheduler, ms |\n"
                + "|---" * 5
                + "|"
            )
            for mode, cases in (("hybrid", CASES), ("auto", CASES[2:3]), ("off", CASES[2:3])):
                pair.set(mode=mode)
                for batch, length in cases:
                    own, theirs = milliseconds_a_round(pair, batch, length)
                    print(f"| {mode} | {batch} | {length} | {own:.2f} | {theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
