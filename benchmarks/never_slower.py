"""The worst cases, one request at a time, each in turns with its baseline.

Run from the checkout: python -m benchmarks.never_slower [FLAGS OF spectre up]
"""

import sys
import time
from collections.abc import Callable

from spectre_runtime.telemetry.record import RECORD_FILE, read_record
from tests.servers.harness import Deployment, deployment, eventually, plain_server

PROMPT = "Once upon a time"
TURNS, TOKENS = 4, 24
# The target picks among these and never repeats one. The drafter knows nothing of that.
UNGUESSABLE = {
    "logit_bias": {str(token): 100 for token in range(20_000, 20_200)},
    "frequency_penalty": 2.0,
    "presence_penalty": 2.0,
}


def in_mode(pair: Deployment, mode: str, **options: object) -> Callable[[], object]:
    return lambda: (pair.set(mode=mode), pair.tokens(PROMPT, TOKENS, **options))


def compare(label: str, ours: Callable[[], object], baseline: Callable[[], object]) -> None:
    seconds = {ours: 0.0, baseline: 0.0}
    for turn in range(TURNS):
        for call in (ours, baseline) if turn % 2 else (baseline, ours):
            started = time.monotonic()
            call()
            seconds[call] += time.monotonic() - started
    print(f"{label}: {seconds[baseline] / seconds[ours]:.2f}×", flush=True)


def against_plain_sglang(pair: Deployment) -> None:
    target = read_record(next(pair.command.home.rglob(RECORD_FILE)).parent).workers[0]
    cores = ",".join(map(str, target.cpus))
    with plain_server(target.model, target_cpus=cores) as plain:
        for server in (plain, pair):
            server.tokens(PROMPT, 2)
        compare(
            "off over no speculative algorithm",
            in_mode(pair, "off"),
            lambda: plain.tokens(PROMPT, TOKENS),
        )


def main() -> None:
    with deployment(*sys.argv[1:]) as pair:
        against_plain_sglang(pair)
        with pair.frozen_drafter():
            eventually(lambda: pair.status().state == "degraded", "the breaker opens")
            compare("auto over off, drafter dead", in_mode(pair, "auto"), in_mode(pair, "off"))
        pair.await_ready()
        compare(
            "auto over off, drafter never agrees, the time to learn that included",
            in_mode(pair, "auto", **UNGUESSABLE),
            in_mode(pair, "off", **UNGUESSABLE),
        )


if __name__ == "__main__":
    main()
