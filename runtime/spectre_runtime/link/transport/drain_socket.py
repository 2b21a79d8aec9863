"""How a drafter's scheduler is told to drain, by its supervisor or by its own HTTP process."""

from collections.abc import Callable

from spectre_runtime.link.transport.status_socket import read_status, serve_status, socket_name

DRAIN_TIMEOUT_S = 5.0  # a target that is slower than this finds the notice waiting for it


def serve_drain(link: str, drain: Callable[[], bool]) -> None:
    """`drain` is called from a thread at each request. It returns whether all targets have left."""
    serve_status(_name(link), lambda: b"drained" if drain() else b"draining")


def ask_to_drain(link: str) -> bool:
    """Whether there is nothing more to wait for. It may be asked again."""
    return read_status(_name(link)) != b"draining"


def _name(link: str) -> str:
    return socket_name(link, 0) + "-drain"
