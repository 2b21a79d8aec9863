"""10,000 mixed requests on tiny models, with aborts, mode changes and drafter faults.

Run from the checkout: python -m benchmarks.soak [REQUESTS]. It exits with 1 if a request fails or
changes, if memory grows after the warm-up, or if any KV is left in use.

The drafter is killed and frozen. The target also reaches it through a relay, which goes silent.
"""

import os
import signal
import sys
import tempfile
import time
from math import inf
from random import Random

import psutil

from spectre_runtime.tuning import MODES
from tests.relay import Relay
from tests.servers.harness import (
    ONE_CORE_EACH,
    Deployment,
    at_once,
    deployment,
    eventually,
    model_accepted,
)
from tests.servers.reference import random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

STAGES = 10  # each has one fault, and the first two are the warm-up
FAULTS = ("silence", "kill", "freeze", "lost bytes", "kill")
FREEZE_S = 4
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
    # Without the libraries' pages, whose share moves with the machine's other processes.
    return sum(info.rss - info.shared for info in map(psutil.Process.memory_info, processes)) / 1e6


def cause(fault: str, pair: Deployment, relay: Relay) -> None:
    if fault in ("silence", "lost bytes"):
        lost = inf if fault == "silence" else 3
        relay.swallow(lost, lost)
        opened = len(relay.connections)
        eventually(lambda: len(relay.connections) > opened, "the link is replaced")
        return
    group = eventually(lambda: pair.status().drafters[0].pid, "the drafter runs")
    os.killpg(group, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    if fault == "freeze":
        time.sleep(FREEZE_S)
        os.killpg(group, signal.SIGCONT)
    else:
        eventually(lambda: not pair.status().drafters[0].connected, "the death is noticed")


def soak(pair: Deployment, relay: Relay, requests: int) -> bool:
    expected = pair.plainly(lambda: [answer(pair, kind) for kind in range(len(KINDS))])
    each_stage = requests // STAGES

    def is_right(number: int) -> bool:
        random = Random(number)
        if number % 50 == 0:
            pair.set(mode=random.choice(MODES), gamma=random.randrange(2, 7))
        if number % each_stage == each_stage // 2:
            cause(FAULTS[number // each_stage % len(FAULTS)], pair, relay)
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
        fault = FAULTS[stage % len(FAULTS)]
        print(f"{numbers.stop} requests, {fault}, {wrong} changed, {memory[-1]:.0f} MB", flush=True)
    pair.await_empty_kv()
    totals, growth = pair.status().totals, memory[-1] / memory[1] - 1
    print(
        f"{time.monotonic() - started:.0f} s; {totals.accepted} drafts accepted; "
        f"{totals.breaker_trips} breaker trips; memory grew by {growth:.1%}; no KV in use"
    )
    return not wrong and model_accepted(totals) > 0 and growth < ALLOWED_GROWTH


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = tiny_pair(folder, vocabulary=SHORT_VOCABULARY)
        relayed = f"ipc://{folder}/relay"
        links = ["--draft", drafter, "--draft-endpoint", relayed, "--drafter-wait", 1]
        with (
            deployment("--target", target, *links, *ONE_CORE_EACH, lookup=True) as pair,
            Relay(relayed, pair.status().drafters[0].endpoint, direct=True) as relay,
        ):
            pair.await_ready()
            passed = soak(pair, relay, int(sys.argv[1]) if sys.argv[1:] else 10_000)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
