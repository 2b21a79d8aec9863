"""The status and control routes of a running target, from outside."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, TypeVar

import msgspec

from spectre_runtime.admin_key import generated_admin_key
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.attachment import Attached, Detached, DrafterAddress
from spectre_runtime.telemetry.drafter.snapshot import AnySnapshot, decode_snapshot
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.telemetry.snapshot import Snapshot
from spectre_runtime.tuning import Tuning

STATUS_ROUTE = "/spectre/status"
SETTINGS_ROUTE = "/spectre/settings"
COSTS_ROUTE = "/spectre/costs"
ATTACH_ROUTE = "/spectre/attach"
DETACH_ROUTE = "/spectre/detach"
LEASE_ROUTE = "/spectre/lease"
CUT_ROUTE = "/spectre/cut"
LEASE_HEADER = "Spectre-Lease"
ADMIN_KEY_VARIABLE = "SPECTRE_ADMIN_API_KEY"
KEY_REFUSED = (401, 403)
_ATTACH_TIMEOUT_S = 120.0  # above the sum of the deadlines of that route's steps
_FAILURES = {400: UsageError, 409: SpectreError}

Reply = TypeVar("Reply")


class Lease(msgspec.Struct, frozen=True):
    """Settings that are changed under a lease go back when it ends."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    seconds: Annotated[float, msgspec.Meta(ge=0, le=600)]  # from now; 0 ends it
    is_new: bool = False


class UnreachableError(SpectreError):
    """Nothing answered. The server may be starting, or gone."""


def auth_headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def default_admin_key() -> str | None:
    return os.environ.get(ADMIN_KEY_VARIABLE, "").strip() or None


def change_refused(url: str) -> UsageError:
    return UsageError(
        f"{url} refused the key for a change. Pass its admin key with --admin-api-key. "
        "A deployment with only an API key has generated one: admin.key in its run folder."
    )


class Client:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout_s: float = 10.0,
        admin_api_key: str | None = None,
    ) -> None:
        """The admin key is sent only when a change needs it.

        By default it is SPECTRE_ADMIN_API_KEY, or the one that this user's deployment generated.
        """
        import httpx  # here, since it takes a third of the time of `spectre --help`

        self.url = url.rstrip("/")
        self.api_key = api_key
        self.admin_api_key = admin_api_key or default_admin_key()
        self.lease: str | None = None  # the id of a lease, with which its changes then lapse
        # A proxy from the environment must not come between us and our own servers.
        self.http = httpx.Client(headers=auth_headers(api_key), timeout=timeout_s, trust_env=False)

    def status(self) -> Snapshot:
        snapshot = self.any_status()
        if not isinstance(snapshot, Snapshot):
            raise UsageError(f"{self.url} is a drafter. Give a target's URL: see `spectre ps`.")
        return snapshot

    def any_status(self) -> AnySnapshot:
        """A target's status, or a drafter's."""
        try:
            return decode_snapshot(bytes(self._call("GET", STATUS_ROUTE, msgspec.Raw)))
        except msgspec.DecodeError:
            raise SpectreError(
                f"{self.url} is not a spectre target or drafter: it has no {STATUS_ROUTE}. "
                "Give the server's URL, without a path."
            ) from None

    def tuning(self) -> Tuning:
        return self._call("GET", SETTINGS_ROUTE, Tuning)

    def set(self, changes: Mapping[str, object]) -> Tuning:
        return self._call("POST", SETTINGS_ROUTE, Tuning, dict(changes))

    def costs(self) -> Costs:
        return self._call("GET", COSTS_ROUTE, Costs)

    def attach(self, address: str, drafter_api_key: str | None = None) -> Attached:
        """Check, measure and add a drafter, by its link's address or its HTTP URL.

        It blocks for seconds. A URL is read with `drafter_api_key`, by default this client's key.
        """
        body = msgspec.to_builtins(DrafterAddress(address, drafter_api_key or self.api_key))
        return self._call("POST", ATTACH_ROUTE, Attached, body, _ATTACH_TIMEOUT_S)

    def detach(self, address: str, drafter_api_key: str | None = None) -> Detached:
        """Remove a drafter. Its requests move to the others, or go on without one."""
        body = msgspec.to_builtins(DrafterAddress(address, drafter_api_key or self.api_key))
        return self._call("POST", DETACH_ROUTE, Detached, body, _ATTACH_TIMEOUT_S)

    def renew_lease(self, lease: Lease) -> None:
        self._call("POST", LEASE_ROUTE, Lease, msgspec.to_builtins(lease))

    def cut_requests(self) -> int:
        return self._call("POST", CUT_ROUTE, int)

    def close(self) -> None:
        self.http.close()

    def _keys_for_a_change(self) -> Iterator[str | None]:
        """A generator, so that the run folders are searched only if the given keys are refused."""
        yield self.api_key
        if self.admin_api_key:
            yield self.admin_api_key
        if generated := generated_admin_key(self.url):
            yield generated

    def _call(
        self,
        method: str,
        route: str,
        shape: type[Reply],
        body: object = None,
        timeout_s: float | None = None,
    ) -> Reply:
        import httpx

        url, timeout = self.url + route, timeout_s or self.http.timeout
        lease = {LEASE_HEADER: self.lease} if self.lease else {}
        try:
            for key in [self.api_key] if method == "GET" else self._keys_for_a_change():
                headers = lease | auth_headers(key)
                response = self.http.request(
                    method, url, json=body, headers=headers, timeout=timeout
                )
                if response.status_code not in KEY_REFUSED:
                    break
        except (httpx.UnsupportedProtocol, httpx.InvalidURL):
            raise UsageError(f"{self.url!r} is not a URL. Write it as http://HOST:PORT.") from None
        except httpx.HTTPError as error:
            raise UnreachableError(
                f"No answer from {self.url} ({error}). Check the URL, or run `spectre up`."
            ) from None
        if response.status_code in KEY_REFUSED and method != "GET":
            raise change_refused(self.url)
        if response.status_code in KEY_REFUSED:
            raise UsageError(f"{self.url} refused the API key. Pass the right one with --api-key.")
        if response.status_code == 503:
            raise UnreachableError(f"The scheduler at {self.url} is silent. See `spectre logs`.")
        try:
            if failure := _FAILURES.get(response.status_code):
                raise failure(msgspec.json.decode(response.content, type=_Refusal).error)
            return msgspec.json.decode(response.content, type=shape)
        except msgspec.DecodeError:
            raise SpectreError(
                f"{self.url} is not a spectre target (HTTP {response.status_code} for {route}). "
                "Give the target's URL, without a path."
            ) from None


class _Refusal(msgspec.Struct):
    error: str
