"""From a drafter's HTTP URL to the address of its link."""

import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import msgspec

from spectre_runtime.client import KEY_REFUSED, STATUS_ROUTE, auth_headers
from spectre_runtime.deploy.planning.link import is_loopback, link_address, link_host
from spectre_runtime.errors import UsageError

TIMEOUT_S = 5.0
_MAX_STATUS_BYTES = 1 << 20
_WILDCARDS = ("0.0.0.0", "::")


class _DrafterStatus(msgspec.Struct):
    role: str = "target"
    link: str | None = None


def is_url(address: str) -> bool:
    return address.strip().lower().startswith(("http://", "https://"))


def link_behind(url: str, api_key: str | None) -> str:
    host, status = link_host(url), _read_status(url, api_key)
    if status.role != "drafter" or not status.link:
        raise UsageError(f"{url} is a target, not a drafter. Give the drafter's URL.")
    link = link_address(status.link, f"The link of {url}", protected=True)
    listens_on = link_host(link)
    if listens_on in _WILDCARDS:
        reachable = f"[{host}]" if host and ":" in host else host
        return link_address(f"{reachable}:{urlsplit(link).port}", url, protected=True)
    if listens_on and is_loopback(listens_on) and not is_loopback(host or ""):
        raise UsageError(
            f"The drafter at {url} listens only on its own machine, at {link}. "
            "Attach that address if it is this machine, or have it listen on 0.0.0.0."
        )
    return link


def base_url(url: str) -> str:
    base = normal_url(url)
    try:
        parts = urlsplit(base)
        is_valid = parts.hostname and parts.port != 0 and not set("@?# ") & set(base)
    except ValueError:
        is_valid = False
    if not (is_valid and base.isprintable()):
        raise UsageError(f"{url!r:.200} is no drafter's address. Write it as http://HOST:PORT.")
    return base


def normal_url(url: str) -> str:
    """People paste an OpenAI base URL too."""
    return url.strip().rstrip("/").removesuffix("/v1").replace("//localhost:", "//127.0.0.1:")


def _read_status(url: str, api_key: str | None) -> _DrafterStatus:
    try:
        code, body = _get(url + STATUS_ROUTE, None)
        if code in KEY_REFUSED and api_key:
            code, body = _get(url + STATUS_ROUTE, api_key)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise UsageError(f"No answer from {url} ({error}). Check the drafter's URL.") from None
    if code in KEY_REFUSED:
        raise UsageError(f"{url} refused the API key. Pass its own with --drafter-api-key.")
    if code == httpx.codes.OK:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(body, type=_DrafterStatus)
    raise UsageError(
        f"{url} gives no drafter's status (HTTP {code}). Start it with `spectre drafter` or with "
        "SPECTRE_DRAFT_LISTEN set, or give its link's address."
    )


def _get(url: str, api_key: str | None) -> tuple[int, bytes]:
    """A caller chose this URL, so the reply is bounded in size and in time."""
    body, deadline = b"", time.monotonic() + TIMEOUT_S
    headers = auth_headers(api_key) | {"Accept-Encoding": "identity"}
    with httpx.stream("GET", url, headers=headers, timeout=TIMEOUT_S, trust_env=False) as response:
        for part in response.iter_raw():
            body += part
            if len(body) > _MAX_STATUS_BYTES or time.monotonic() > deadline:
                break
    return response.status_code, body
