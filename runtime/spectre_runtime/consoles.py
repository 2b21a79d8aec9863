"""A target's schedulers, asked as one. Each data-parallel replica has a console of its own."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from spectre_runtime.link.transport.console import ask_console, count_consoles
from spectre_runtime.telemetry.replicas import merge
from spectre_runtime.telemetry.snapshot import Snapshot

_QUESTIONS = ("costs", "settings")  # any replica's answer stands for all


class Consoles:
    def __init__(self, run_dir: str, replicas: int) -> None:
        self._run_dir, self._replicas = run_dir, replicas
        self._last: list[Snapshot | None] = [None] * replicas
        self._changing = threading.Lock()  # so that all replicas get changes in one order

    def status(self) -> Snapshot | None:
        replies = self._ask_all("status")
        snapshots = [msgspec.json.decode(r, type=Snapshot) if r else None for r in replies]
        if self._replicas == 1:
            return snapshots[0]
        self._last = last = [new or old for new, old in zip(snapshots, self._last, strict=True)]
        return merge(last, silent=[reply is None for reply in replies])

    def ask(self, topic: str, body: bytes = b"") -> bytes | None:
        """None without an answer. A change needs one from every replica."""
        if self._replicas == 1:
            return ask_console(self._run_dir, topic, body)
        if topic == "status":
            snapshot = self.status()
            return msgspec.json.encode(snapshot) if snapshot else None
        if topic in _QUESTIONS:
            return next(filter(None, self._ask_all(topic, body)), None)
        # While one replica is silent none is changed, or they would differ once it is back.
        if not all(self._ask_all("settings")):
            return None
        with self._changing:
            replies = self._ask_all(topic, body)
        return replies[0] if all(replies) else None

    def _ask_all(self, topic: str, body: bytes = b"") -> list[bytes | None]:
        def ask(replica: int) -> bytes | None:
            return ask_console(self._run_dir, topic, body, replica)

        if self._replicas == 1:
            return [ask(0)]
        with ThreadPoolExecutor(self._replicas) as pool:
            return list(pool.map(ask, range(self._replicas)))


def read_local_status(folder: Path) -> Snapshot | None:
    """Of the target with this run folder, without the supervisor's view."""
    try:
        opened = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        run_dir = f"/proc/{os.getpid()}/fd/{opened}"  # short enough for a socket's address
        return Consoles(run_dir, max(1, count_consoles(run_dir))).status()
    except msgspec.DecodeError:
        return None
    finally:
        os.close(opened)
