"""The draft link's addresses and its secret. The link carries users' prompts."""

import ipaddress
import os
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from spectre_runtime.deploy.planning.ports import require_port
from spectre_runtime.deploy.supervision.runs import IPC_PATH_LIMIT
from spectre_runtime.deploy.text_file import read_text_file
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import LISTEN_VARIABLE

SECRET_VARIABLE = "SPECTRE_LINK_SECRET"
SECRET_LIMIT_BYTES = 4096
SHORTEST_SECRET = 16

_TCP = re.compile(r"(?:tcp://)?(\*|[\w.-]+|\[[0-9a-f:.]+\]):(\d{1,5})/?", re.ASCII | re.IGNORECASE)
_LISTENING = ("--listen", LISTEN_VARIABLE)
_MAKE_SECRET = "Make one with `openssl rand -hex 32`"


def read_secret(file: str | None) -> str | None:
    if file:
        text = read_text_file(Path(os.path.expanduser(file)), "the link secret", SECRET_LIMIT_BYTES)
    elif not (text := os.environ.get(SECRET_VARIABLE, "")):
        return None
    secret = text.strip()
    if not SHORTEST_SECRET <= len(secret) <= SECRET_LIMIT_BYTES or not secret.isprintable():
        raise UsageError(
            f"The link secret in {file or SECRET_VARIABLE} must be one line of {SHORTEST_SECRET} "
            f"to {SECRET_LIMIT_BYTES} characters. {_MAKE_SECRET}."
        )
    return secret


def link_address(text: str, flag: str, *, protected: bool) -> str:
    """The address as ZMQ takes it. `protected`: there is a secret, or the user waived it."""
    text = text.strip()
    if text.startswith("ipc://") and text[6:7] not in ("", "@", "*"):  # those have no permissions
        path = os.path.abspath(os.path.expanduser(text[6:]))
        if len(os.fsencode(path)) > IPC_PATH_LIMIT:
            raise UsageError(f"{flag}: {path} is over {IPC_PATH_LIMIT} bytes. Use a shorter path.")
        return f"ipc://{path}"
    found = _TCP.fullmatch(text)
    if not found or not 0 < int(found[2]) < 65536 or (found[1] == "*" and flag not in _LISTENING):
        raise UsageError(f"{flag} cannot be {text!r}. Use tcp://HOST:PORT or ipc:///PATH.")
    host = {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(found[1].lower(), found[1])
    if not protected and not is_loopback(host):
        file, waive = "--link-secret-file", "pass --allow-insecure-link"
        if flag == LISTEN_VARIABLE:  # SGLang's launcher has no such flags
            file, waive = "SPECTRE_LINK_SECRET_FILE", "set SPECTRE_ALLOW_INSECURE_LINK=true"
        raise UsageError(
            f"{flag} {text} would carry users' prompts over the network unencrypted and "
            f"unauthenticated. Give both sides one secret, with {file} or "
            f"{SECRET_VARIABLE}. {_MAKE_SECRET}. On a trusted network, {waive}."
        )
    return f"tcp://{host}:{int(found[2])}"


def link_host(address: str) -> str | None:
    """Of a link's address or a URL. None for a socket on this machine."""
    return None if address.startswith("ipc://") else urlsplit(address).hostname


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_listenable(address: str, taken_ports: set[int], flag: str = "--listen") -> None:
    if address.startswith("tcp://"):
        parts = urlsplit(address)
        host = parts.hostname or ""
        if ":" not in host and not host.replace(".", "").isdecimal():
            raise UsageError(f"{flag} takes an IP address, not {host!r}. Use 0.0.0.0 for all.")
        require_port(host, parts.port or 0, taken_ports, flag)
        return
    # ZMQ would delete whatever is at the path.
    path = Path(address.removeprefix("ipc://"))
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
            raise UsageError(f"{path} is already in use. Choose another path for {flag}.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot create a socket in {path.parent}. Give {flag} a writable folder.")
