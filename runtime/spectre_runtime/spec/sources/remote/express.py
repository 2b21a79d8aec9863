"""The target's part in express rounds: serial rounds whose bookkeeping keeps no device waiting."""

from collections.abc import Sequence
from operator import lt

from spectre_runtime.link.protocol.messages import Order
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.sources.remote.pool import DrafterPool


class ExpressRound:
    def __init__(
        self, drafters: DrafterPool, end: TargetEnd, places: list[int], max_drafts: list[int]
    ) -> None:
        self._drafters = drafters
        self._end = end
        self._places = places  # of the next batch's requests, in the pass that is running
        self._max_drafts = max_drafts

    @classmethod
    def announce(
        cls,
        drafters: DrafterPool,
        running: Sequence[RemoteRequest | None],
        batch: Sequence[RemoteRequest | None],
        steps: int,
        order: Order,
    ) -> "ExpressRound | None":
        """None unless one drafter is up to date with the whole batch, and all of it is running."""
        places = {request: place for place, request in enumerate(running)}
        requests = [r for r in batch if r and r in places and r.synced_len == len(r.tokens)]
        end = drafters.common_home(requests) if len(requests) == len(batch) else None
        if not (end and end.usable and end.drafter and end.drafter.express):
            return None
        end.stand_by(requests, steps, order)
        drafters.flush()
        return cls(drafters, end, [places[r] for r in requests], [r.max_drafts for r in requests])

    def start(self, runs: Sequence[list[int]]) -> None:
        """Call as soon as the running pass's tokens are known."""
        gained = [len(runs[place]) for place in self._places]
        if any(map(lt, gained, self._max_drafts)):  # else every answer is complete
            last_tokens = [runs[place][-1] for place in self._places]
            self._end.accepted(gained, last_tokens, self._drafters.link.now())
            self._drafters.flush()

    def drafts(self) -> list[list[int]] | None:
        return self._end.take_express_drafts()
