"""How long a GPU would wait for the host in a serial round, measured without a GPU.

The GPU's code path runs in real processes, on the stand-in for CUDA, where each pass is a timed
wait. To compare two commits, run it in a checkout of each, on a machine that is otherwise idle.

Run from a clone: python -m benchmarks.host_time
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median

import msgspec

from benchmarks.idle_profile import idle_by_part, idle_by_round
from spectre_runtime.widths import coarse_batches
from tests import cuda_standin
from tests.cuda_standin.timed import ModelCosts, Setup
from tests.servers.harness import ONE_CORE_EACH, Deployment, deployment, eventually
from tests.servers.reference import random_prompts
from tests.servers.tiny_models import tiny_pair

# Roughly Qwen3-32B and Qwen3-0.6B on an H200. They only set how much host work a pass can hide.
TARGET = ModelCosts({1: 18.3, 8: 18.5, 64: 20.1, 128: 22.4, 256: 30.7, 512: 53.9}, 6e-5, 22)
DRAFTER = ModelCosts({1: 1.7, 64: 1.9, 256: 2.4, 2048: 8}, 2.7e-5, 10)
VOCABULARY = 512  # short, since work on logits would be the device's
LONG_CONTEXT = 8000


@contextmanager
def timed_deployment(folder: Path) -> Iterator[Deployment]:
    shape = {"heads": 2, "layers": 1, "vocabulary": VOCABULARY, "context": 12288}
    target, drafter = tiny_pair(folder, "qwen3", **shape)
    setup = msgspec.json.encode(Setup(TARGET, DRAFTER)).decode()
    environment = cuda_standin.environment(folder) | {cuda_standin.TIMED_VARIABLE: setup}
    sizes = " ".join(map(str, coarse_batches(range(1, 257))))  # a CPU's own lack a GPU's 128
    limits = f"--max-total-tokens 1200000 --max-running-requests 256 --cuda-graph-bs-decode {sizes}"
    flags = cuda_standin.server_flags(256, limits)
    pair = ["--target", target, "--draft", drafter, "--compression", "off"]
    with deployment(*pair, *flags, *ONE_CORE_EACH, **environment) as server:
        server.set(mode="serial", gamma=4)
        yield server


def decode_for(server: Deployment, seconds: float, batch: int, length: int) -> tuple[float, float]:
    """The start and the end of a time in which a full batch decoded."""
    prompts = [prompt[:length] for prompt in random_prompts(batch, length, 0, below=VOCABULARY)]
    sampling = {"max_new_tokens": 4000, "temperature": 0, "ignore_eos": True}
    before = sum(server.status().totals.rounds.values())

    def is_full() -> bool:
        status = server.status()
        recent, held = status.recent_rounds[-16:], status.drafters[0].draft_kv_tokens or 0
        is_read = length < LONG_CONTEXT or held >= batch * length
        return is_read and all(done.number > before and done.batch == batch for done in recent)

    with ThreadPoolExecutor(1) as pool:
        body = {"input_ids": prompts, "sampling_params": sampling}
        pool.submit(server.http.post, "/generate", json=body)
        try:
            eventually(is_full, "the batch is full", every_s=0.2)
            started = time.monotonic()
            time.sleep(seconds)
            window = started, time.monotonic()
        finally:
            server.http.post("/abort_request", json={"abort_all": True})
    server.await_empty_kv()
    return window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 128])
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, LONG_CONTEXT])
    parser.add_argument("--seconds", type=float, default=8.0, help="for each case")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="spectre-") as name,
        timed_deployment(Path(name)) as server,
    ):
        print("The device's idle milliseconds in a serial round at γ=4, on this host's clock.")
        for length in options.contexts:
            for batch in options.batches:
                before = server.status().totals
                windows = [decode_for(server, options.seconds, batch, length)]
                idle = [1e3 * seconds for seconds in idle_by_round(Path(name), windows)]
                gained = server.status().totals - before
                rounds, bookkeeping = gained.rounds["serial"], 1e3 * gained.seconds.bookkeeping
                figures = (
                    f"median {median(idle):.2f}, mean {mean(idle):.2f}; "
                    f"{gained.express_rounds} of {rounds} rounds were express, "
                    f"{gained.prepared_rounds} prepared ahead, "
                    f"and bookkeeping took {bookkeeping / rounds:.2f} of CPU time"
                )
                print(f"\n{batch} at once, with prompts of {length} tokens: {figures}")
                for part, seconds in idle_by_part(Path(name), windows).items():
                    print(f"{1e3 * seconds:8.2f}  {part}", flush=True)


if __name__ == "__main__":
    main()
