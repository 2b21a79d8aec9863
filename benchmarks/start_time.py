"""Time a warm `spectre up` against SGLang starting the same target alone.

    python benchmarks/start_time.py [--profile NAME] [--target MODEL --draft MODEL] [--repeats N]

Warm means that the weights are on disk and the costs are saved, so one start comes first and is
reported apart. The baseline has no speculative algorithm, and the same devices and kernels. It is
timed until it listens and until it has answered a short request; `up` is timed until it returns,
by which time a request has gone through speculation. Run it on an otherwise idle machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from spectre_cli.options.settings import resolve_up
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.planner import plain_command
from spectre_runtime.deploy.planning.ports import http_url, next_free_port, planned_ports
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.supervision.logs import Log
from spectre_runtime.deploy.supervision.readiness import is_ready
from spectre_runtime.deploy.supervision.worker import Worker

TIMEOUT_S = 1800
FIRST_REQUEST = {"text": "Hello", "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}
SPECTRE = [sys.executable, "-m", "spectre_cli"]


def time_up(flags: list[str]) -> float:
    began = time.monotonic()
    try:
        call = [*SPECTRE, "up", "--detach", *flags]
        subprocess.run(call, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_S)
        return time.monotonic() - began
    finally:
        subprocess.run([*SPECTRE, "down"], check=True, capture_output=True, timeout=TIMEOUT_S)


def time_plain(settings: UpSettings, folder: Path) -> tuple[float, float]:
    command, url = plain_command(settings, folder), http_url(settings.host, settings.port)
    began = time.monotonic()
    worker = Worker(command, Secrets(), Log(folder / "plain.log"))
    try:
        with httpx.Client(trust_env=False, timeout=TIMEOUT_S) as http:
            while not is_ready(http, url):
                if worker.exit_code is not None or time.monotonic() > began + TIMEOUT_S:
                    sys.exit("\n".join(["The baseline did not start:", *worker.last_words()[-20:]]))
                time.sleep(0.1)
            listening = time.monotonic() - began
            http.post(f"{url}/generate", json=FIRST_REQUEST).raise_for_status()
        return listening, time.monotonic() - began
    finally:
        worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("profile", "target", "draft", "port"):
        parser.add_argument(f"--{name}", help="as in spectre up")
    parser.add_argument("--repeats", type=int, default=3)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    repeats = max(given.pop("repeats"), 1)
    given.setdefault("port", next_free_port("127.0.0.1", 30000, planned_ports()))
    flags = [f"--{name}={value}" for name, value in given.items()]
    profile = given.pop("profile", None)
    settings = resolve_up(given, profile).settings

    with tempfile.TemporaryDirectory(prefix="spectre-") as home:
        os.environ["SPECTRE_HOME"] = home
        first = time_up(flags)
        runs = [(*time_plain(settings, Path(home)), time_up(flags)) for _ in range(repeats)]

    print(f"{'spectre up, first start':<32}{first:6.1f} s")
    labels = (
        "SGLang alone, until it listens",
        "SGLang alone, until it answers",
        "spectre up, warm",
    )
    medians = []
    for label, times in zip(labels, zip(*runs, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{label:<32}{medians[-1]:6.1f} s  (from {min(times):.1f} to {max(times):.1f})")
    listens, answers, warm = medians
    print(f"ratio: {warm / answers:.2f}× its first answer, {warm / listens:.2f}× its listening")


if __name__ == "__main__":
    main()
