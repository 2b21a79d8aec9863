"""Takes a deployment through what the monitor can show, for about a minute, and records it.

    python docs/record_demo.py NEW_FILE [URL]

It changes the mode and freezes the first drafter for a while, so use a deployment without users.
The folder of an IPC endpoint is recorded as /run/spectre, so that the file can be published.
"""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from spectre_cli.deployment.connect import choose_run, connect
from spectre_cli.tui.live import LiveFeed
from spectre_runtime.client import Client
from spectre_runtime.deploy.supervision.runs import live_runs
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.dataset import builtin_dataset
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.telemetry.recording import RecordingWriter
from spectre_runtime.telemetry.snapshot import Drafter

PATIENCE_S = 120


def start_user(url: str, api_key: str | None, tokens: int) -> threading.Event:
    """Sends one request after another for as long as the event is set."""
    endpoint, active = find_endpoint(url, api_key), threading.Event()

    def ask() -> None:
        for prompt in cycle(builtin_dataset().prompts):
            active.wait()
            body = {"messages": prompt, "max_tokens": tokens, "temperature": 0}
            endpoint.call("/v1/chat/completions", body | {"model": endpoint.model}, PATIENCE_S)

    threading.Thread(target=ask, daemon=True).start()
    return active


def wait_for(client: Client, holds: Callable[[Drafter], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds(client.status().drafters[0]):
        if time.monotonic() > deadline:
            raise SpectreError(f"The breaker did not {what} in {PATIENCE_S} s. See `spectre logs`.")
        time.sleep(0.5)


def perform(client: Client, drafter_pid: int, native: threading.Event) -> None:
    time.sleep(6)
    client.set({"mode": "hybrid"})
    time.sleep(8)
    native.set()
    time.sleep(8)
    native.clear()
    os.killpg(drafter_pid, signal.SIGSTOP)
    try:
        wait_for(client, lambda drafter: drafter.breaker == "open", "open")
        time.sleep(2)
    finally:
        os.killpg(drafter_pid, signal.SIGCONT)
    client.set({"mode": "auto"})
    wait_for(client, lambda drafter: drafter.breaker == "closed", "close")
    time.sleep(20)
    native.set()
    time.sleep(4)


def main(path: Path, url: str | None) -> None:
    client = connect(url, os.environ.get("SPECTRE_API_KEY"))
    drafter, mode = client.status().drafters[0], client.tuning().mode
    # A process id means something only on the machine that gave it.
    choose_run(live_runs(), client.url)
    if drafter.pid is None or drafter.url is None:
        raise SpectreError("The first drafter is remote. Use a deployment that has its own.")
    writer = RecordingWriter(path)
    native = start_user(drafter.url, client.api_key, tokens=32)
    try:
        client.set({"mode": "off"})
        start_user(client.url, client.api_key, tokens=96).set()
        time.sleep(10)
        with LiveFeed(client, writer):
            perform(client, drafter.pid, native)
    finally:
        if client.tuning().mode != mode:
            client.set({"mode": mode})
    path.write_bytes(re.sub(rb'ipc://[^" ]*/', b"ipc:///run/spectre/", path.read_bytes()))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) == 3 else None)
    except SpectreError as error:
        sys.exit(f"error: {error}")
