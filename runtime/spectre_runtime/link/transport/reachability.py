"""Why a link cannot be made. ZMQ itself would only retry in silence."""

import socket
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import recv_monitor_message

from spectre_runtime.link.transport.sockets import dealer

TIMEOUT_S = 3.0
# ZMTP 3 greets with a signature, a version, and the name of its security mechanism.
_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_MAJOR_VERSION = b"\x03"
_VERSION_BYTES, _MECHANISM_BYTES = 2, 20
_SAME_SECRET = "Start both with the same --link-secret-file or SPECTRE_LINK_SECRET."


def link_fault(address: str, secret: str | None) -> str | None:
    """The cause and its remedy, or None if a connection gets through its handshake."""
    try:
        with _connected(address) as stream:
            mechanism = _mechanism(stream)
    except OSError as error:
        return (
            f"Nothing listens at {address} ({error.strerror or error}). "
            "Give the drafter's --listen address, or its HTTP URL."
        )
    if mechanism is None:
        return (
            f"{address} does not answer as a drafter's link. "
            "If that is its HTTP port, write it as http://HOST:PORT."
        )
    if not address.startswith("tcp://"):
        return None
    is_encrypted = mechanism == b"CURVE"
    if is_encrypted != bool(secret):
        has, lacks = ("drafter", "target") if is_encrypted else ("target", "drafter")
        return f"{address}: the {has} has a link secret, and the {lacks} has none. {_SAME_SECRET}"
    if secret and not _shakes_hands(address, secret):
        return f"The drafter at {address} has another link secret than the target. {_SAME_SECRET}"
    return None


def _connected(address: str) -> socket.socket:
    if address.startswith("tcp://"):
        parts = urlsplit(address)
        return socket.create_connection((parts.hostname, parts.port or 0), TIMEOUT_S)
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.settimeout(TIMEOUT_S)
        stream.connect(address.removeprefix("ipc://"))
    except OSError:
        stream.close()
        raise
    return stream


def _mechanism(stream: socket.socket) -> bytes | None:
    """ZMQ speaks first, so another kind of server is sent nothing."""
    try:
        with stream.makefile("rb") as incoming:
            signature = incoming.read(len(_SIGNATURE))
            if signature[:1] != _SIGNATURE[:1]:
                return None
            stream.sendall(_SIGNATURE + _MAJOR_VERSION)
            rest = incoming.read(_VERSION_BYTES + _MECHANISM_BYTES)
    except OSError:
        return None
    return rest[_VERSION_BYTES:].rstrip(b"\0") or None


def _shakes_hands(address: str, secret: str) -> bool:
    """A CURVE server closes the connection on a greeting that it cannot decrypt."""
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with dealer(address, secret) as link, link.get_monitor_socket(outcomes) as monitor:
        link.connect(address)
        event = recv_monitor_message(monitor) if monitor.poll(int(1e3 * TIMEOUT_S)) else None
        link.disable_monitor()
    return event is None or event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
