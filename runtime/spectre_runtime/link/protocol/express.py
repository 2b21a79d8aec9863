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
    def __init__(self, order: StandBy, streams: list[Stream], burst: PreparedBurst) -> None:
        self._order = order
        self._streams = streams
        self._burst = burst
        self._most_gained = [len(stream.main.guesses) + 1 for stream in streams]
        self._first_steps = self._further_steps([[] for _ in streams]) or 1

    @classmethod
    def prepare(
        cls, model: DraftModel, peer: Peer, order: StandBy, context: int
    ) -> "Express | None":
        """None unless every request stands where the target believes, with its drafts made."""
        order = replace(order, steps=min(order.steps, peer.max_guesses))
        streams = [peer.streams[number] for number in order.requests if number in peer.streams]
        sequences = [stream.main for stream in streams]
        if (
            len(set(streams)) != len(order.requests)
            or [len(sequence.committed) for sequence in sequences] != order.bases
            or any(stream.branches or stream.main.backlog != 1 for stream in streams)
            or max(sequence.cache.length for sequence in sequences) + 2 + order.steps > context
        ):
            return None
        caches, unfed = (
            [sequence.cache for sequence in sequences],
            [sequence.unfed(1)[0] for sequence in sequences],
        )
        burst = model.prepare_burst(caches, order.bases, unfed, order.steps)
        return cls(order, streams, burst) if burst else None

    def draft(self, outcome: Accepted) -> ExpressDrafts | None:
        """After a reply, call `catch_up` before anything else touches the model or the requests."""
        gained, count = outcome.gained, len(self._streams)
        fits = len(gained) == len(outcome.last_tokens) == count
        if not (
            outcome.round == self._order.round and fits and all(map(le, gained, self._most_gained))
        ):
            return None
        further = self._further_steps if self._order.floor else None
        drafts, seconds = self._burst.run(gained, outcome.last_tokens, self._first_steps, further)
        self._outcome, self._seconds = outcome, seconds
        return ExpressDrafts(outcome.round, drafts, seconds)

    def catch_up(self, peer: Peer) -> None:
        outcome, guesses = self._outcome, self._burst.guesses()
        for stream, gained, last, new in zip(
            self._streams, outcome.gained, outcome.last_tokens, guesses, strict=True
        ):
            rolled_back, _ = stream.commit([*stream.main.drafts[: gained - 1], last])
            peer.work.rollbacks += rolled_back
            sequence = stream.main
            sequence.guesses, sequence.cache.length = new, len(sequence.committed) + len(new) - 1
            sequence.goal = stream.verify = len(
                new
            )  # or it would draft on while the target verifies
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
