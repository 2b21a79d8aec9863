"""How long a GPU would wait for the host, and the speed that this projects, without a GPU.

The GPU's code path runs in real processes, on the stand-in for CUDA. Each pass is a timed wait with
an H200's costs for Qwen3-32B and Qwen3-0.6B. A release runs beside this checkout, turn by turn.

Run from a clone: python -m benchmarks.host_time [idle] [speed] [--device-speed K]
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean, median

import msgspec

from benchmarks.idle_profile import PARTS, idle_by_part, idle_by_round
from tests import cuda_standin
from tests.cuda_standin.timed import ModelCosts, Setup
from tests.servers.harness import ONE_CORE_EACH, Deployment, deployment, eventually
from tests.servers.reference import random_prompts
from tests.servers.tiny_models import tiny_pair

RELEASE = "2413565"
# The target's are that release's calibration on an H200, less the 1.9 ms by which it exceeded a
# plain step. A draft step is a third of what SGLang's STANDALONE round took beyond its pass. The
# costs of context and of launching a prefill are estimates.
TARGET = ModelCosts({1: 18.3, 8: 18.5, 64: 20.1, 128: 22.4, 256: 30.7, 512: 53.9}, 6e-5, 22)
DRAFTER = ModelCosts({1: 1.7, 64: 1.9, 256: 2.4, 2048: 8}, 2.7e-5, 10)
# Tokens a second at 1, 8 and 64 requests, measured on that H200.
MEASURED = {
    "off": (54.3, 414, 2963),
    "auto": (73.8, 519, 2913),
    "serial": (73.2, 497, 2767),
    "STANDALONE": (113, 772, 3803),
}
BATCHES = (1, 8, 64)
PROMPT_TOKENS, NEW_TOKENS, LONG_CONTEXT = 32, 256, 8000
WAVES = {1: 6, 8: 2, 64: 1}  # small batches need more answers for a steady acceptance
TURNS, TURN_S, STEADY_S = 4, 2.0, 10.0
VOCABULARY = 512  # short, since work on logits would be the device's


class Projection:
    """A deployment on the timed stand-in. Seconds and rates are scaled back to the H200's."""

    def __init__(self, server: Deployment, folder: Path, speed: float) -> None:
        self.server, self.folder, self.speed = server, folder, speed

    def ask(self, batch: int, length: int, new: int, seed: int) -> None:
        prompts = [p[:length] for p in random_prompts(batch, length, seed, below=VOCABULARY)]
        sampling = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True}
        self.server.http.post("/generate", json={"input_ids": prompts, "sampling_params": sampling})

    def end_to_end(self, mode: str, batch: int) -> float:
        """The load that was measured on the H200: a whole batch at once, to its last token."""
        self.server.set(mode=mode, gamma=4)
        self.server.flush_cache()
        started, waves = time.monotonic(), 1 if mode == "off" else WAVES[batch]
        for wave in range(waves):
            self.ask(batch, PROMPT_TOKENS, NEW_TOKENS, seed=wave)
        return waves * batch * NEW_TOKENS / (time.monotonic() - started) / self.speed

    @contextmanager
    def steady(self, mode: str, batch: int, length: int = PROMPT_TOKENS) -> Iterator[None]:
        """A full batch decodes meanwhile."""
        server = self.server
        server.set(mode=mode, gamma=4)
        before = sum(server.status().totals.rounds.values())

        def is_full() -> bool:
            status = server.status()
            recent, held = status.recent_rounds[-16:], status.drafters[0].draft_kv_tokens or 0
            is_read = length < LONG_CONTEXT or held >= batch * length
            return is_read and all(done.number > before and done.batch == batch for done in recent)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.ask, batch, length, 4000, 0)
            try:
                eventually(is_full, "the batch is full", every_s=0.2)
                yield
            finally:
                server.http.post("/abort_request", json={"abort_all": True})
        server.await_empty_kv()

    def steady_rate(self, mode: str, batch: int, seconds: float) -> tuple[float, float]:
        """Tokens a second, and the speed-up that status claims over the second half of them."""
        with self.steady(mode, batch):
            seen = [self.server.status()]
            for _ in range(10):
                time.sleep(seconds / self.speed / 10)
                seen.append(self.server.status())
        tokens = seen[-1].totals.tokens - seen[0].totals.tokens
        claimed = mean(status.speculation.speedup for status in seen[5:])
        return tokens / (seen[-1].time - seen[0].time) / self.speed, claimed


@contextmanager
def projection(release: str | None, gpus: int, speed: float) -> Iterator[Projection]:
    with tempfile.TemporaryDirectory(prefix="spectre-") as name:
        folder = Path(name)
        shape = {"heads": 2, "layers": 1, "vocabulary": VOCABULARY, "context": 12288}
        target, drafter = tiny_pair(folder, "qwen3", **shape)
        environment = cuda_standin.environment(
            folder, *(_unpack(release, folder) if release else ())
        )
        setup = msgspec.json.encode(Setup(TARGET, DRAFTER, gpus, speed)).decode()
        environment |= {cuda_standin.TIMED_VARIABLE: setup, "PYTHONSAFEPATH": "1"}
        flags = cuda_standin.server_flags(
            256, "--max-total-tokens 1200000 --max-running-requests 256"
        )
        pair = ["--target", target, "--draft", drafter, "--compression", "off"]
        with deployment(*pair, *flags, *ONE_CORE_EACH, **environment) as server:
            yield Projection(server, folder, speed)


def _unpack(commit: str, folder: Path) -> list[Path]:
    archive = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    (code := folder / "release").mkdir()
    subprocess.run(["tar", "-x", "--exclude=tests", "-C", code], input=archive, check=True)
    return [code, code / "runtime"]


def table(*header: object) -> None:
    print()
    row(*header)
    print("|---" * len(header) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def report_idle(before: Projection, after: Projection) -> None:
    cases = [(batch, length) for length in (PROMPT_TOKENS, LONG_CONTEXT) for batch in BATCHES]
    profiles = []
    table("Requests", "Context", "Release: median idle ms, and mean", "This checkout", "Ratio")
    for batch, length in cases:
        windows: dict[Projection, list[tuple[float, float]]] = {before: [], after: []}
        for _ in range(TURNS if length == PROMPT_TOKENS else 1):
            for system, seen in windows.items():
                with system.steady("serial", batch, length):
                    started = time.monotonic()
                    time.sleep(TURN_S if length == PROMPT_TOKENS else TURNS * TURN_S / 2)
                    seen.append((started, time.monotonic()))
        idle = [idle_by_round(system.folder, seen) for system, seen in windows.items()]
        shown = (f"{median(each) * 1e3:.2f}, {mean(each) * 1e3:.2f}" for each in idle)
        row(batch, length, *shown, f"{median(idle[1]) / median(idle[0]):.2f}")
        if length == PROMPT_TOKENS and batch in (BATCHES[0], BATCHES[-1]):
            profiles += [idle_by_part(system.folder, seen) for system, seen in windows.items()]
    table("Median idle ms", "Release, 1", "This checkout, 1", "Release, 64", "This checkout, 64")
    for part in PARTS:
        row(part, *(f"{profile[part] * 1e3:.2f}" for profile in profiles))


def report_speed(label: str, system: Projection, modes: list[str], beside_measured: bool) -> None:
    # `auto` goes first, as after a first start.
    rates = {mode: [system.end_to_end(mode, b) for b in BATCHES] for mode in [*modes, "off"]}
    for mode, of_mode in rates.items():
        cells = [f"{r:,.0f} ({r / off:.2f}×)" for r, off in zip(of_mode, rates["off"], strict=True)]
        if beside_measured:
            errors = (r / real - 1 for r, real in zip(of_mode, MEASURED[mode], strict=True))
            cells = [f"{cell}, {error:+.0%}" for cell, error in zip(cells, errors, strict=True)]
        row(f"{label}, `{mode}`", *cells)
    cells = []
    for batch in BATCHES:
        (off, _), (auto, claimed) = (
            system.steady_rate(mode, batch, seconds)
            for mode, seconds in (("off", STEADY_S if batch > 8 else 2), ("auto", STEADY_S))
        )
        cells.append(f"{claimed:.2f}× for {auto / off:.2f}×")
    row(f"{label}, status's claim with a full batch", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", default=["idle", "speed"], help="idle, speed or both")
    parser.add_argument("--release", default=RELEASE, help="the commit to compare with")
    parser.add_argument(
        "--device-speed",
        type=float,
        default=1.0,
        help="run the device K times as fast, which stands for a host K times as slow",
    )
    options = parser.parse_args()
    if unknown := set(options.reports) - {"idle", "speed"}:
        parser.error(f"there is no report {unknown.pop()!r}; use idle or speed")
    speed = options.device_speed
    with ExitStack() as running:
        before = running.enter_context(projection(options.release, 1, speed))
        after = running.enter_context(projection(None, 1, speed))
        if "speed" in options.reports:
            print("\nPROJECTED tokens a second. Percentages are beside the H200's measurements.")
            table("", *(f"{batch} at once" for batch in BATCHES))
            row("`STANDALONE`, measured on the H200", *MEASURED["STANDALONE"])
            report_speed("Release, one GPU", before, ["auto", "serial"], beside_measured=True)
            report_speed("One GPU", after, ["auto", "serial"], beside_measured=False)
            with projection(None, 2, speed) as apart:
                report_speed("Two GPUs", apart, ["auto", "hybrid"], beside_measured=False)
        if "idle" in options.reports:
            print("\nThe device's idle time in a serial round at γ=4, on this host's clock.")
            report_idle(before, after)


if __name__ == "__main__":
    main()
