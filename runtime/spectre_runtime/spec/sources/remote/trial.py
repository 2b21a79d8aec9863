"""Checks and measures a drafter on a connection of its own, so that no round is disturbed.

The target has answered a few sample prompts beforehand. Serial rounds are replayed along those
answers, which gives the acceptance that real rounds would have had.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import (
    Drafts,
    Hello,
    Order,
    Refusal,
    Stage,
    Sync,
    ToTarget,
    Update,
    Welcome,
)
from spectre_runtime.link.protocol.request import common_prefix
from spectre_runtime.spec.sources.remote.pool import Link
from spectre_runtime.telemetry.attachment import PairMeasurement

GREET_TIMEOUT_S = 10.0
MEASURE_TIMEOUT_S = 20.0
_REPEAT_HELLO_S = 0.1  # frames are dropped until the connection is up
_ROUNDS_WITHOUT_ANSWER = 4


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the target's greedy one; empty if it had no time for it


@dataclass
class _Replay:
    number: int
    answer: list[int]  # what is yet to be committed
    unsent: list[int]
    sent: int = 0


class Trial:
    def __init__(self, link: Link, tokenizer: str, vocabulary: int) -> None:
        """The drafter is number 0 on `link`."""
        self._link = link
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._round = 0
        self._steps: dict[int, list[float]] = defaultdict(list)  # seconds, by sequences
        self._link_seconds: list[float] = []
        self._runs: list[tuple[int, int]] = []  # drafts offered and accepted

    def greet(self) -> Welcome | Refusal | None:
        deadline = self._link.now() + GREET_TIMEOUT_S
        while (now := self._link.now()) < deadline:
            self._hello(parting=False)
            for reply in self._replies(now + _REPEAT_HELLO_S):
                if isinstance(reply, Welcome | Refusal):
                    return reply
        return None

    def measure(self, samples: Sequence[Sample], gamma: int) -> PairMeasurement:
        """The first sample runs alone and the others together, which times two sizes of step."""
        deadline = self._link.now() + MEASURE_TIMEOUT_S
        replays = [_Replay(n, s.answer[1:], s.prompt + s.answer[:1]) for n, s in enumerate(samples)]
        for batch in (replays[:1], replays[1:]):
            rounds = 0
            while batch and self._run_round(batch, gamma - 1, deadline):
                rounds += 1
                batch = [
                    replay
                    for replay in batch
                    if len(replay.answer) >= gamma - 1 or rounds < _ROUNDS_WITHOUT_ANSWER
                ]
        return self._measurement(gamma)

    def part(self) -> None:
        self._hello(parting=True)

    def _hello(self, parting: bool) -> None:
        hello = Hello(
            self._tokenizer, self._vocabulary, self._round, [], knows_drain=True, parting=parting
        )
        self._link.send(0, wire.encode(hello))

    def _run_round(self, batch: Sequence[_Replay], depth: int, deadline: float) -> bool:
        """False if the drafter had no time or no room for it."""
        self._round += 1
        updates = [Update(r.number, r.sent, r.unsent, depth) for r in batch]
        asked = self._link.now()
        self._link.send(0, wire.encode(Sync(self._round, updates, Order(wait=True))))
        reply = next(filter(self._is_ready, self._replies(deadline)), None)
        if not isinstance(reply, Drafts):
            return False
        worked = reply.work.prefill_seconds + sum(seconds for _, seconds in reply.work.steps)
        self._link_seconds.append(max(0.0, self._link.now() - asked - worked))
        for sequences, seconds in reply.work.steps:
            self._steps[sequences].append(seconds)
        chains = {draft.request: draft.chains[0].tokens for draft in reply.drafts if draft.chains}
        for replay in batch:
            if replay.number not in chains:
                return False
            self._commit(replay, chains[replay.number][:depth])
        return True

    def _commit(self, replay: _Replay, drafts: list[int]) -> None:
        replay.sent += len(replay.unsent)
        if drafts and len(replay.answer) >= len(drafts):
            accepted = common_prefix(drafts, replay.answer)
            self._runs.append((len(drafts), accepted))
            replay.unsent = replay.answer[: accepted + 1]
            replay.answer = replay.answer[accepted + 1 :]
        else:  # only the steps are timed
            replay.unsent, replay.answer = drafts or replay.unsent[-1:], []

    def _is_ready(self, reply: ToTarget) -> bool:
        is_current = isinstance(reply, Drafts) and reply.round == self._round
        return is_current and isinstance(reply, Drafts) and reply.stage >= Stage.READY

    def _replies(self, deadline: float) -> Iterator[ToTarget]:
        while (left := deadline - self._link.now()) > 0:
            for _, frame in self._link.receive(left):
                try:
                    yield wire.decode_for_target(frame)
                except wire.VersionError as error:
                    yield Refusal(str(error))
                except wire.BadFrameError:
                    continue

    def _measurement(self, gamma: int) -> PairMeasurement:
        draft_ms = {size: 1e3 * median(seconds) for size, seconds in sorted(self._steps.items())}
        accepted = sum(accepted for _, accepted in self._runs)
        rejections = sum(accepted < offered for offered, accepted in self._runs)
        return PairMeasurement(
            gamma=gamma,
            t_draft_ms=next(iter(draft_ms.values()), None),
            link_ms=1e3 * median(self._link_seconds) if self._link_seconds else None,
            accept_length=1 + accepted / len(self._runs) if self._runs else None,
            agreement=accepted / (accepted + rejections) if self._runs else None,
            draft_ms=draft_ms,
        )
