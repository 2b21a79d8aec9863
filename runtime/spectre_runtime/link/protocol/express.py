"""The drafter's part in express rounds: it drafts first, and does its bookkeeping afterwards.

While the target verifies, the drafter prepares a burst for every outcome. The outcome then starts
that burst with no work for each request. The usual `Sync` follows, and finds its drafts made.
"""

from collections.abc import Sequence
from math import prod
from operator import le

from msgspec.structs import replace

from spectre_runtime.estimators.acceptance import confidence_level
from spectre_runtime.link.protocol.messages import Accepted, ExpressDrafts, StandBy
from spectre_runtime.link.protocol.model import DraftModel, PreparedBurst
from spectre_runtime.link.protocol.peer import Peer, steps_above_floor
from spectre_runtime.link.protocol.stream import Stream


class Express:
    def __init__(self, order: StandBy, streams: dict[int, Stream], burst: PreparedBurst) -> None:
        """`streams` are by their place in the order."""
        self._order = order
        self._places, self._streams = list(streams), list(streams.values())
        self._burst = burst
        self._most_gained = [len(stream.main.guesses) + 1 for stream in self._streams]
        self._first_steps = self._further_steps([[] for _ in streams]) or 1

    @classmethod
    def prepare(
        cls, model: DraftModel, peer: Peer, order: StandBy, context: int
    ) -> "Express | None":
        """None unless every request stands where the target believes, with its drafts made.

        Those that no round would wait for go without: lost ones, and those still being prefilled.
        """
        order = replace(order, steps=min(order.steps, peer.max_guesses))
        found = enumerate(map(peer.streams.get, order.requests))
        streams = {place: stream for place, stream in found if stream and not stream.in_background}
        sequences = [stream.main for stream in streams.values()]
        bases = [len(sequence.committed) for sequence in sequences]
        if (
            not streams
            or not len(set(order.requests)) == len(order.requests) == len(order.bases)
            or bases != [order.bases[place] for place in streams]
            or any(stream.branches or stream.main.backlog != 1 for stream in streams.values())
            or max(sequence.cache.length for sequence in sequences) + 2 + order.steps > context
        ):
            return None
        caches, unfed = (
            [sequence.cache for sequence in sequences],
            [sequence.unfed(1)[0] for sequence in sequences],
        )
        burst = model.prepare_burst(caches, bases, unfed, order.steps)
        return cls(order, streams, burst) if burst else None

    def draft(self, outcome: Accepted) -> ExpressDrafts | None:
        """After a reply, call `catch_up` before anything else touches the model or the requests."""
        count, places = len(self._order.requests), self._places
        gained, last_tokens = outcome.gained, outcome.last_tokens
        if outcome.round != self._order.round or not len(gained) == len(last_tokens) == count:
            return None
        if len(places) < count:
            gained, last_tokens = [gained[n] for n in places], [last_tokens[n] for n in places]
        if not all(map(le, gained, self._most_gained)):
            return None
        further = self._further_steps if self._order.floor else None
        drafts, seconds = self._burst.run(gained, last_tokens, self._first_steps, further)
        self._gained, self._last_tokens, self._seconds = gained, last_tokens, seconds
        if len(places) < count:
            by_place = dict(zip(places, drafts, strict=True))
            drafts = [by_place.get(place, []) for place in range(count)]
        return ExpressDrafts(outcome.round, drafts, seconds)

    def catch_up(self, peer: Peer) -> None:
        guesses = self._burst.guesses()
        for stream, gained, last, new in zip(
            self._streams, self._gained, self._last_tokens, guesses, strict=True
        ):
            rolled_back, _ = stream.commit([*stream.main.drafts[: gained - 1], last])
            peer.work.rollbacks += rolled_back
            sequence = stream.main
            sequence.guesses, sequence.cache.length = new, len(sequence.committed) + len(new) - 1
            sequence.goal = stream.verify = len(new)  # or it drafts on while the target verifies
        for _ in guesses[0]:
            peer.timed_step(len(guesses), self._seconds / len(guesses[0]))

    def _further_steps(self, chances: Sequence[Sequence[float]]) -> int:
        """Given the probabilities of each request's drafts so far. The rule of any other wait."""
        order = self._order
        left = order.steps - len(chances[0])
        if not order.floor:
            return left
        gain = sum(prod(order.odds[confidence_level(p)] for p in row) for row in chances)
        return 0 if gain < order.floor else min(left, steps_above_floor(gain, order.floor))
