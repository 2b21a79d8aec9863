"""What the attach and detach routes take and return."""

from typing import Annotated

from msgspec import Meta, Struct

_Text = Annotated[str, Meta(max_length=1024)]


class DrafterAddress(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    address: _Text  # of its link, or its HTTP URL
    api_key: _Text | None = None  # the drafter's, to read its status at that URL


class PairMeasurement(Struct, frozen=True, kw_only=True):
    """Taken on a connection of its own, before the drafter gets any user's request."""

    gamma: int
    t_draft_ms: float | None = None
    link_ms: float | None = None
    # These two are None if the target was too busy to answer the sample prompts in time.
    accept_length: float | None = None  # at `gamma`
    agreement: float | None = None
    draft_ms: dict[int, float] = {}  # one step, by the sequences in it


class Attached(Struct, frozen=True, kw_only=True):
    endpoint: str  # the link's address, which may be a name
    model: str | None = None
    was_attached: bool = False  # so nothing has changed
    measured: PairMeasurement | None = None


class Detached(Struct, frozen=True, kw_only=True):
    endpoint: str
