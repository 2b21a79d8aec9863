"""The addresses behind a target's endpoints. An endpoint with a host name follows DNS.

Each name has a thread of its own, so a slow resolver delays no round and no other name.
"""

import ipaddress
import socket
import threading
from collections.abc import Callable, Iterable, Mapping

RESOLVE_EVERY_S = 2.0
# A name may vanish for a moment while its records change, so its pool is not emptied at once.
_EMPTY_ANSWERS = 3
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)

Addresses = tuple[str, ...]


def is_name(endpoint: str) -> bool:
    if not endpoint.startswith("tcp://"):
        return False
    try:
        ipaddress.ip_address(_host_and_port(endpoint)[0].strip("[]"))
    except ValueError:
        return True
    return False


def resolve(endpoint: str) -> Addresses:
    """Empty if the name has no records. Raises OSError if the resolver fails."""
    if not is_name(endpoint):
        return (endpoint,)
    host, port = _host_and_port(endpoint)
    try:
        records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:  # no valid name
        return ()
    except socket.gaierror as error:
        if error.errno in _NO_RECORDS:
            return ()
        raise
    # A host with both kinds of record would be counted twice.
    v4 = {str(address[0]) for family, *_, address in records if family == socket.AF_INET}
    hosts = v4 or {f"[{address[0]}]" for *_, address in records}
    return tuple(f"tcp://{host}:{port}" for host in sorted(hosts))


class Discovery:
    def __init__(
        self,
        endpoints: Iterable[str],
        resolver: Callable[[str], Addresses] = resolve,
        every_s: float = RESOLVE_EVERY_S,
    ) -> None:
        self.current: Mapping[str, Addresses] = {}  # replaced whole at each change
        self._resolver = resolver
        self._every_s = every_s
        self._lock = threading.Lock()
        self._removed: dict[str, threading.Event] = {}  # by name; ends its thread
        for endpoint in endpoints:
            self.add(endpoint, () if is_name(endpoint) else (endpoint,))

    def add(self, endpoint: str, addresses: Addresses) -> None:
        with self._lock:
            if endpoint in self.current:
                return
            self.current = {**self.current, endpoint: addresses}
            if is_name(endpoint):
                self._removed[endpoint] = removed = threading.Event()
                threading.Thread(
                    target=self._follow, args=(endpoint, removed), name="spectre-dns", daemon=True
                ).start()

    def remove(self, endpoint: str) -> None:
        with self._lock:
            self.current = {kept: each for kept, each in self.current.items() if kept != endpoint}
            if removed := self._removed.pop(endpoint, None):
                removed.set()

    def _follow(self, name: str, removed: threading.Event) -> None:
        empty_answers = 0
        while not removed.is_set():
            try:
                addresses = self._resolver(name)
            except OSError:
                addresses = None  # the pool stays as it is while the resolver is out
            empty_answers = empty_answers + 1 if addresses == () else 0
            if addresses or empty_answers >= _EMPTY_ANSWERS:
                with self._lock:
                    if not removed.is_set() and addresses != self.current[name]:
                        self.current = {**self.current, name: addresses or ()}
            removed.wait(self._every_s)


def _host_and_port(endpoint: str) -> tuple[str, str]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host, port
