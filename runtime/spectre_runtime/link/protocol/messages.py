"""Everything that crosses the link between a target and a drafter, with its limits."""

import secrets
from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from spectre_runtime.estimators.acceptance import CONFIDENCE_LEVELS
from spectre_runtime.request import Sampling
from spectre_runtime.tuning import GAMMA_LIMIT

MAX_CONTEXT = 1 << 18  # tokens of one request
MAX_REQUESTS = 1024  # of one target
MAX_CHAIN = 4 * GAMMA_LIMIT
MAX_BRANCHES = 64
MAX_TIMINGS = 256
LEAST_PREFILL = 16  # tokens in a pass of a slow drafter; fewer would take nearly as long

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Token = Annotated[int, Meta(ge=0, lt=1 << 31)]
Level = Annotated[int, Meta(ge=0, lt=CONFIDENCE_LEVELS)]
Depth = Annotated[int, Meta(ge=0, le=GAMMA_LIMIT)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Duration = Annotated[float, Meta(ge=1e-9, le=3600)]
Share = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(max_length=1024)]
Odds = Annotated[
    tuple[Share, ...], Meta(min_length=CONFIDENCE_LEVELS, max_length=CONFIDENCE_LEVELS)
]
RequestIds = Annotated[list[Count], Meta(max_length=MAX_REQUESTS)]


def new_instance() -> int:
    return secrets.randbits(60)


class Device(Struct, array_like=True, frozen=True):
    """Where a model runs, so that the two ends can tell whether they compete."""

    machine: Text
    units: Annotated[tuple[Text, ...], Meta(max_length=4096)]  # cores or GPUs

    def overlaps(self, other: "Device") -> bool:
        return self.machine == other.machine and not set(self.units).isdisjoint(other.units)


class TargetIdentity(Struct, array_like=True, frozen=True):
    """For the drafter's status alone."""

    model: Text
    url: Text
    host: Text
    replica: Count | None = None


class Hello(Struct, array_like=True, tag=1):
    """The target's handshake, repeated as a heartbeat. It also repairs lost releases."""

    tokenizer: Text
    vocabulary: Count
    round: Count  # the last Sync sent
    requests: RequestIds  # all that the drafter may still hold
    instance: Count = field(default_factory=new_instance)  # the same on each of its connections
    target: TargetIdentity | None = None
    parting: bool = False  # it has no requests there any more, and the drafter may forget it


class Update(Struct, array_like=True):
    request: Count
    base: Count  # committed tokens that the drafter holds already; 0 starts afresh
    tokens: Annotated[list[Token], Meta(max_length=MAX_CONTEXT)]  # committed since
    verify: Depth  # the most drafts that this round will verify
    sampling: Sampling | None = None  # only where it starts afresh

    # Other passages of a compressed prompt, in place of as many of the first tokens held.
    new_start: Annotated[list[Token], Meta(max_length=MAX_CONTEXT)] = []


class Order(Struct, array_like=True, frozen=True):
    wait: bool = False  # the target is waiting for the drafts that it will verify
    ahead: Depth = 0  # tokens to draft past those, the bonus token's guess included
    branches: Annotated[int, Meta(ge=0, le=MAX_BRANCHES)] = 0
    floor: Amount = 0.0  # end the wait once the gains of the batch's last drafts sum to less
    # The chance of acceptance at each confidence level.
    odds: Odds = (1.0,) * CONFIDENCE_LEVELS
    takes_turns: bool = False  # on one device: prefill only while the target waits
    # These two keep the waits for a slow drafter short. 0 sets no limit.
    quick_prefill: Count = 0  # lowers the figure in its Identity
    prefill_seconds: Amount = 0.0  # when it takes turns, it starts no chunk after so many


class Sync(Struct, array_like=True, tag=2):
    round: Count
    updates: Annotated[list[Update], Meta(max_length=MAX_REQUESTS)]
    order: Order


class Release(Struct, array_like=True, tag=3):
    requests: RequestIds


class DrafterLoad(Struct, array_like=True):
    native_running: Count = 0
    native_queued: Count = 0
    native_tokens_per_s: Amount = 0.0
    native_kv_tokens: Count = 0
    native_time_share: Share = 0.0
    draft_requests: Count = 0  # of every target
    draft_kv_tokens: Count = 0
    draft_time_share: Share = 0.0
    kv_capacity: Count = 0
    longest_step: Amount = 0.0  # seconds of recent work that a draft may have to queue behind
    bad_frames: Count = 0
    native_step: Amount = 0.0  # seconds, the recent mean


class Identity(Struct, array_like=True, frozen=True):
    instance: Count  # another one after a restart
    model: Text
    url: Text
    device: Device
    context: Count  # the longest sequence it takes
    quick_prefill: Count  # prompt tokens it prefills while a target waits; more go in between
    fallbacks: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()  # fast paths it goes without
    express: bool = False  # it can serve express rounds
    kv_read: Share = 0.0  # seconds that each token of context adds to a step, by its reckoning


class Welcome(Struct, array_like=True, tag=4):
    drafter: Identity
    load: DrafterLoad
    is_draining: bool = False  # it is about to stop; then it also sends a Welcome unasked


class Refusal(Struct, array_like=True, tag=5):
    reason: Text


class Chain(Struct, array_like=True):
    tokens: Annotated[list[Token], Meta(max_length=MAX_CHAIN)]
    confidence: Annotated[list[Level], Meta(max_length=MAX_CHAIN)]

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.confidence):
            raise ValueError("a chain needs one confidence for each token")


class Draft(Struct, array_like=True):
    request: Count
    base: Count  # the committed tokens that the chains continue
    chains: Annotated[list[Chain], Meta(max_length=MAX_BRANCHES + 1)]  # the likeliest first


class Stage(IntEnum):
    WORKING = 0
    READY = 1  # what the target waits for is here
    DONE = 2  # so is everything drafted ahead


class Work(Struct, array_like=True):
    """What the drafter did for this target since its last reply."""

    # Sequences in the step, and seconds.
    steps: Annotated[
        list[tuple[Annotated[int, Meta(ge=1, le=1 << 20)], Duration]], Meta(max_length=MAX_TIMINGS)
    ] = []
    prefill_tokens: Count = 0
    prefill_seconds: Amount = 0.0
    rollbacks: Count = 0
    branch_hits: Count = 0


class Drafts(Struct, array_like=True, tag=6):
    round: Count
    stage: Stage
    drafts: Annotated[list[Draft], Meta(max_length=MAX_REQUESTS)]
    unknown: RequestIds  # it has lost these, and needs their whole context
    refused: RequestIds  # it has no room for these
    work: Work


class StandBy(Struct, array_like=True, tag=7):
    """Sent while a pass runs: the next serial round will want drafts for just these requests."""

    round: Count  # of the Sync that will follow
    requests: Annotated[list[Count], Meta(min_length=1, max_length=MAX_REQUESTS)]
    bases: Annotated[list[Count], Meta(max_length=MAX_REQUESTS)]  # committed before that pass
    steps: Annotated[int, Meta(ge=1, le=GAMMA_LIMIT)]
    floor: Amount  # these two as in an Order
    odds: Odds


class Accepted(Struct, array_like=True, tag=8):
    """The outcome of that pass, in the order of the StandBy."""

    round: Count
    gained: Annotated[
        list[Annotated[int, Meta(ge=1, le=GAMMA_LIMIT)]], Meta(max_length=MAX_REQUESTS)
    ]
    last_tokens: Annotated[list[Token], Meta(max_length=MAX_REQUESTS)]


class ExpressDrafts(Struct, array_like=True, tag=9):
    round: Count
    drafts: Annotated[
        list[Annotated[list[Token], Meta(max_length=GAMMA_LIMIT)]],
        Meta(min_length=1, max_length=MAX_REQUESTS),
    ]
    seconds: Amount  # that the steps took


ToDrafter = Hello | Sync | Release | StandBy | Accepted
ToTarget = Welcome | Refusal | Drafts | ExpressDrafts
