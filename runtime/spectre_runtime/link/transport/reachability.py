"""Why a link cannot be made. ZMQ itself would only retry in silence."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import recv_monitor_message

from spectre_runtime.link.transport.sockets import dealer

TIMEOUT_S = 3.0
_SAME_SECRET = "Start both with the same --link-secret-file or SPECTRE_LINK_SECRET."


def link_fault(address: str, secret: str | None) -> str | None:
    """The cause and its remedy, or None if a connection gets through its handshake."""
    try:
        is_zmq = _greets_as_zmq(address)
    except OSError as error:
        return (
            f"Nothing listens at {address} ({error.strerror or error}). "
            "Give the drafter's --listen address, or its HTTP URL."
        )
    if not is_zmq:
        return (
            f"{address} does not answer as a drafter's link. "
            "If that is its HTTP port, write it as http://HOST:PORT."
        )
    if _shakes_hands(address, secret):
        return None
    if secret and not _shakes_hands(address, None):
        return f"The drafter at {address} has another link secret than the target. {_SAME_SECRET}"
    has, lacks = ("target", "drafter") if secret else ("drafter", "target")
    return f"{address}: the {has} has a link secret, and the {lacks} has none. {_SAME_SECRET}"


def _greets_as_zmq(address: str) -> bool:
    """ZMQ speaks first, beginning with 0xFF, so another kind of server is sent nothing."""
    parts, is_tcp = urlsplit(address), address.startswith("tcp://")
    tcp_family = socket.AF_INET6 if address.startswith("tcp://[") else socket.AF_INET
    with socket.socket(tcp_family if is_tcp else socket.AF_UNIX) as stream:
        stream.settimeout(TIMEOUT_S)
        stream.connect((parts.hostname, parts.port) if is_tcp else address.removeprefix("ipc://"))
        with suppress(OSError):
            return stream.recv(1) == b"\xff"
    return False


def _shakes_hands(address: str, secret: str | None) -> bool:
    """A drafter hangs up unless both have the same secret, or neither has one."""
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with dealer(address, secret) as link, link.get_monitor_socket(outcomes) as monitor:
        link.connect(address)
        event = recv_monitor_message(monitor) if monitor.poll(int(1e3 * TIMEOUT_S)) else None
        link.disable_monitor()
    return event is None or event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
