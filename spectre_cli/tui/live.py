"""Polls a server on a thread, so that a slow or dead server never freezes the screen."""

import threading
import time
from collections import deque

from spectre_cli.tui.view import STALE_AFTER_S, FeedState
from spectre_runtime.client import Client, UnreachableError
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot
from spectre_runtime.telemetry.recording import RecordingWriter

POLL_S = 1.0
UNTAKEN_LIMIT = 600


class LiveFeed:
    def __init__(self, client: Client, writer: RecordingWriter | None = None) -> None:
        self._client = client
        self._writer = writer
        self._writing = threading.Lock()
        self._untaken: deque[AnySnapshot] = deque(maxlen=UNTAKEN_LIMIT)
        self._stopped = threading.Event()
        self._server_time: float | None = None
        self._heard_at = time.monotonic()
        self._answered = False
        self._error: SpectreError | None = None
        self.recording_error: SpectreError | None = None

    def __enter__(self) -> "LiveFeed":
        # A daemon, because quitting must not wait for a request to time out.
        threading.Thread(target=self._poll_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        with self._writing:
            self._stop_recording()

    def take(self, paused: bool = False) -> list[AnySnapshot]:
        """Pausing stops nothing here. A wrong key or URL is raised, since no wait cures it."""
        error = self._error
        if error and not self._answered and not isinstance(error, UnreachableError):
            raise error
        return [self._untaken.popleft() for _ in range(len(self._untaken))]

    def state(self) -> FeedState:
        silent_s, error, writer = time.monotonic() - self._heard_at, self._error, self._writer
        return FeedState(
            source=self._client.url,
            silent_s=int(silent_s) if silent_s > STALE_AFTER_S else None,
            problem=str(error) if error else None,
            activity=f"● recording {writer.path.name}" if writer else None,
            warning=str(self.recording_error) if self.recording_error else None,
        )

    def _poll_until_stopped(self) -> None:
        while not self._stopped.is_set():
            began = time.monotonic()
            self._poll()
            self._stopped.wait(began + POLL_S - time.monotonic())

    def _poll(self) -> None:
        try:
            snapshot = self._client.any_status()
        except SpectreError as error:
            self._error = error
            return
        self._answered, self._error = True, None
        if snapshot.time != self._server_time:
            self._server_time, self._heard_at = snapshot.time, time.monotonic()
            self._record(snapshot)
            self._untaken.append(snapshot)

    def _record(self, snapshot: AnySnapshot) -> None:
        with self._writing:
            try:
                if self._writer:
                    self._writer.write(snapshot)
            except SpectreError as error:
                self.recording_error = error
                self._stop_recording()

    def _stop_recording(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
