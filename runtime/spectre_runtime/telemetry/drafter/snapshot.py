"""One typed picture of a drafter, as it sees itself. The rules of `snapshot` hold here too."""

import re
from typing import Literal

import msgspec
from msgspec import Struct, field

from spectre_runtime.telemetry.snapshot import (
    SCHEMA,
    DeviceLoad,
    Event,
    NativeLoad,
    Snapshot,
    State,
)

_LOOPBACK = re.compile(r"//(127\.0\.0\.1|\[::1\]|localhost):")


class DraftWork(Struct, kw_only=True):
    """A step that drafts for several targets counts in full for each of them."""

    steps: int = 0
    step_seconds: float = 0.0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    rollbacks: int = 0
    branch_hits: int = 0
    refusals: int = 0  # requests turned away for want of room


class ServedTarget(Struct, kw_only=True):
    number: int  # from 1, in the order of arrival, and never used again
    model: str | None = None
    url: str | None = None  # as its own machine reaches it
    host: str | None = None
    replica: int | None = None  # from 0, if it has several
    connected: bool = True  # false once it is silent, until it is forgotten
    silent_s: float = 0.0
    requests: int = 0
    context_tokens: int = 0  # of those requests
    steps_per_s: float = 0.0  # these two over the last RATE_WINDOW_S
    time_share: float = 0.0
    totals: DraftWork = field(default_factory=DraftWork)

    def url_from(self, host: str | None) -> str | None:
        """A target that serves on every interface knows itself only by its loopback address."""
        if not self.url or self.host == host:
            return self.url or None
        return _LOOPBACK.sub(lambda _: f"//{self.host}:", self.url)


class DraftLoad(Struct, kw_only=True):
    requests: int | None = None  # of every target
    kv_tokens: int | None = None
    kv_limit: int | None = None  # the most that drafts may hold
    time_share: float | None = None  # of the last RATE_WINDOW_S, 0 to 1


class NativeCost(Struct, kw_only=True):
    """What drafting cost the server's own users in the last RATE_WINDOW_S. None without any."""

    delay_ms: float | None = None  # that a native step waited for drafts, on average
    slowdown: float | None = None  # the time of native steps with those waits, over that without


class DrafterTotals(Struct, kw_only=True):
    draft_seconds: float = 0.0
    native_seconds: float = 0.0
    native_delay_seconds: float = 0.0  # native steps waiting for drafts
    native_steps: int = 0
    bad_frames: int = 0


class DrafterSnapshot(Struct, kw_only=True):
    schema: int = SCHEMA
    role: Literal["drafter"] = "drafter"
    state: State
    time: float
    started: float | None = None
    model: str
    url: str | None = None
    pid: int | None = None
    host: str | None = None
    link: str | None = None  # where it listens for targets, as bound
    borrowed: bool = False  # started by SGLang's own launcher
    targets: list[ServedTarget] = []
    kv_capacity: int | None = None
    draft: DraftLoad = field(default_factory=DraftLoad)
    native: NativeLoad = field(default_factory=NativeLoad)
    native_cost: NativeCost = field(default_factory=NativeCost)
    totals: DrafterTotals = field(default_factory=DrafterTotals)
    fallbacks: list[str] = []
    events: list[Event] = []  # oldest first
    devices: list[DeviceLoad] = []

    @property
    def connected_targets(self) -> int:
        return sum(target.connected for target in self.targets)


AnySnapshot = Snapshot | DrafterSnapshot


class _Role(Struct):
    role: str = "target"  # which early recordings leave out


def decode_snapshot(data: bytes | str, strict: bool = True) -> AnySnapshot:
    if msgspec.json.decode(data, type=_Role).role == "drafter":
        return msgspec.json.decode(data, type=DrafterSnapshot, strict=strict)
    return msgspec.json.decode(data, type=Snapshot, strict=strict)
