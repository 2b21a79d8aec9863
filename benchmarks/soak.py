"""10,000 mixed requests on tiny models, with aborts, mode changes and drafter kills.

Run from the checkout: python -m benchmarks.soak [REQUESTS]. It exits with 1 if a request fails or
changes, if memory grows after the warm-up, or if any KV is left in use.
"""

import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from random import Random

import psutil

from spectre_runtime.control.tuning import MODES
from tests.servers.harness import ONE_CORE_EACH, Deployment, at_once, deployment
from tests.servers.reference import random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

STAGES = 10  # the drafter is killed in every other one, and the first two are the warm-up
AT_ONCE = 24
ALLOWED_GROWTH = 0.02
OPTIONS = [
    {},
    {"frequency_penalty": 1.0, "repetition_penalty": 1.2},
    {"stop": ["e t", "ing"]},
    {"logprobs": 2},
    {"temperature": 1.0, "min_p": 1.0},
    {"regex": "[a-z ]{30}"},
]
KINDS = [
    (prompt, 4 + number % 13, OPTIONS[number % len(OPTIONS)])
    for number, prompt in enumerate(random_prompts(120, below=SHORT_VOCABULARY))
]


def answer(pair: Deployment, kind: int) -> tuple[str, list[int], str]:
    choice = pair.complete(*KINDS[kind]).choices[0]
    return choice.text, choice.token_ids, choice.finish_reason


def target_megabytes(pair: Deployment) -> float:
    server = psutil.Process(pair.status().target.pid)
    processes = [psutil.Process(pair.command.process.pid), server, *server.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def soak(pair: Deployment, requests: int) -> bool:
    expected = pair.plainly(lambda: [answer(pair, kind) for kind in range(len(KINDS))])
    each_stage = requests // STAGES

    def is_right(number: int) -> bool:
        random = Random(number)
        if number % 50 == 0:
            pair.set(mode=random.choice(MODES), gamma=random.randrange(2, 7))
        if number % (2 * each_stage) == each_stage * 3 // 2:
            with suppress(ProcessLookupError, TypeError):  # it may be between two lives
                os.killpg(pair.status().drafters[0].pid, signal.SIGKILL)
        kind = random.randrange(len(KINDS))
        if random.random() < 0.1:
            with pair.complete(KINDS[kind][0], 200, {"ignore_eos": True}, stream=True) as stream:
                return bool(next(stream).choices)
        return answer(pair, kind) == expected[kind]

    wrong, memory, started = 0, [], time.monotonic()
    for stage in range(STAGES):
        numbers = range(stage * each_stage, (stage + 1) * each_stage)
        wrong += at_once(is_right, numbers, AT_ONCE).count(False)
        pair.await_ready(timeout_s=200)
        memory.append(target_megabytes(pair))
        print(f"{numbers.stop} requests, {wrong} changed, {memory[-1]:.0f} MB", flush=True)
    pair.await_empty_kv()
    totals, growth = pair.status().totals, memory[-1] / memory[1] - 1
    print(
        f"{time.monotonic() - started:.0f} s; {totals.accepted} drafts accepted; "
        f"{totals.breaker_trips} breaker trips; memory grew by {growth:.1%}; no KV in use"
    )
    return not wrong and totals.accepted > 0 and growth < ALLOWED_GROWTH


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = tiny_pair(folder, vocabulary=SHORT_VOCABULARY)
        with deployment("--target", target, "--draft", drafter, *ONE_CORE_EACH) as pair:
            passed = soak(pair, int(sys.argv[1]) if sys.argv[1:] else 10_000)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
