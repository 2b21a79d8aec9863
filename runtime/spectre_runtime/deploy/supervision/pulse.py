"""Whether the target's scheduler still answers."""

import threading
from contextlib import closing

from spectre_runtime.client import Client, UnreachableError
from spectre_runtime.errors import SpectreError

PROBE_EVERY_S = 5.0


class Pulse:
    """Probes from a thread, and patiently: a server that is slow under load does not hang."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._silent_s = 0.0
        self._closed = threading.Event()
        client = Client(url, api_key, timeout_s)
        threading.Thread(target=self._probe, args=(client,), daemon=True).start()

    def lost_after(self, seconds: float) -> bool:
        """The caller counts the time, so that a pause of its own is not blamed on the target."""
        self._silent_s += seconds
        return self._silent_s >= self._timeout_s

    def close(self) -> None:
        self._closed.set()

    def _probe(self, client: Client) -> None:
        with closing(client):
            while not self._closed.wait(min(PROBE_EVERY_S, self._timeout_s / 4)):
                if _answers(client):
                    self._silent_s = 0.0


def _answers(client: Client) -> bool:
    try:
        client.tuning()  # the lightest question for the scheduler's process
    except SpectreError as error:
        return not isinstance(error, UnreachableError)  # an odd answer is still a sign of life
    return True
