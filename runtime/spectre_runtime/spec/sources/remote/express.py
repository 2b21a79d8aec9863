"""The target's part in express rounds: serial rounds whose bookkeeping keeps no device waiting."""

from collections.abc import Mapping, Sequence
from operator import lt

from spectre_runtime.link.protocol.messages import Order
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec.sources.remote.pool import DrafterPool

Rows = Sequence[RemoteRequest | None]


class ExpressRound:
    """Its drafter must lack just one run of each request: some of its drafts, and one token more.

    That run comes from the round that is running or, after a prefill, from the last round that
    ended. A new request's first token is such a run too.
    """

    def __init__(
        self, drafters: DrafterPool, end: TargetEnd, batch: Rows, places: list[int] | None
    ) -> None:
        self._drafters = drafters
        self._end = end
        self._batch = batch
        self._synced = [(request, request.synced_len) for request in filter(None, batch)]
        self._max_drafts = [request.max_len - length - 1 for request, length in self._synced]
        self._places = places  # of those requests in the round that is running, if one is

    @classmethod
    def announce(
        cls,
        drafters: DrafterPool,
        batch: Rows,
        running: Rows | None,
        last_runs: Mapping[RemoteRequest | None, list[int]],
        steps: int,
        order: Order,
    ) -> "ExpressRound | None":
        """None unless one drafter can draft so for every row of `batch` that is not None."""
        requests = list(filter(None, batch))
        end = drafters.common_home(requests)
        if not (end and end.usable and end.drafter and end.drafter.express):
            return None
        # On a shared device, a prompt may be prefilled only while the target waits.
        if drafters.shares_device(end) and not all(r.is_prefilled for r in requests):
            return None
        places = None
        if running is not None:
            place_of = {request: place for place, request in enumerate(running)}
            if not all(r in place_of and r.synced_len == len(r.tokens) for r in requests):
                return None
            places = [place_of[request] for request in requests]
        elif not all(_lacks_one_run(r, last_runs.get(r, ())) for r in requests):
            return None
        end.stand_by(requests, steps, order)
        drafters.flush()
        return cls(drafters, end, batch, places)

    def start_after_round(self, runs: Sequence[list[int]]) -> bool:
        """Call as soon as the running round's tokens are known."""
        return self._places is not None and self._start([runs[place] for place in self._places])

    def start_if_no_round_ran(self) -> bool:
        """Call once every pass has been committed."""
        return self._places is None and self._start([r.tokens[n:] for r, n in self._synced])

    def drafts(self) -> list[list[int]] | None:
        drafts = self._end.take_express_drafts()
        if drafts is None or len(drafts) == len(self._batch):
            return drafts
        in_order = iter(drafts)
        return [next(in_order) if request else [] for request in self._batch]

    def _start(self, runs: Sequence[list[int]]) -> bool:
        gained = list(map(len, runs))
        if 0 in gained or not any(map(lt, gained, self._max_drafts)):  # or all answers are complete
            return False
        self._end.accepted(gained, [run[-1] for run in runs], self._drafters.link.now())
        self._drafters.flush()
        return True


def _lacks_one_run(request: RemoteRequest, last_run: Sequence[int]) -> bool:
    """It lacks nothing yet if its prefill is still running."""
    lacking = len(request.tokens) - request.synced_len
    return request.synced_len > 0 and lacking in (0, 1, len(last_run))
