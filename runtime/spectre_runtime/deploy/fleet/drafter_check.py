"""Checks and measures a drafter on a connection of its own, so that no round is disturbed.

The target has answered a few sample prompts beforehand. Serial rounds are replayed along those
answers, which gives the acceptance that real rounds would have had.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from spectre_runtime.errors import UsageError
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
from spectre_runtime.link.transport.sockets import TargetSockets
from spectre_runtime.request import common_prefix
from spectre_runtime.telemetry.attachment import PairMeasurement
from spectre_runtime.worker_spec import TargetSpec

GREET_TIMEOUT_S = 10.0
MEASURE_TIMEOUT_S = 20.0
_REPEAT_HELLO_S = 0.1  # frames are dropped until the connection is up
_ROUNDS_WITHOUT_ANSWER = 4


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the target's greedy one; empty if it had no time for it


@dataclass
class _Request:
    number: int
    answer: list[int]  # what is yet to be committed
    unsent: list[int]
    sent: int = 0


class DrafterCheck:
    def __init__(self, address: str, secret: str | None, spec: TargetSpec, vocabulary: int) -> None:
        self._address, self._spec, self._vocabulary = address, spec, vocabulary
        self._link = TargetSockets([address], secret)
        self._instance, self._round = secrets.randbits(60), 0
        self._steps: dict[int, list[float]] = defaultdict(list)  # seconds, by sequences
        self._link_seconds: list[float] = []
        self._runs: list[tuple[int, int]] = []  # drafts offered and accepted

    def greet(self) -> str:
        """The drafter's model. Raises UsageError if it cannot draft for this target."""
        drafter, deadline = f"The drafter at {self._address}", time.monotonic() + GREET_TIMEOUT_S
        while time.monotonic() < deadline:
            self._send_hello(parting=False)
            for reply in self._replies(time.monotonic() + _REPEAT_HELLO_S):
                match reply:
                    case Refusal(reason=reason):
                        raise UsageError(f"{drafter} cannot draft for {self._spec.model}: {reason}")
                    case Welcome(is_draining=True):
                        raise UsageError(f"{drafter} is stopping. Attach it once it is back.")
                    case Welcome():
                        return reply.drafter.model
        raise UsageError(
            f"{self._address} did not answer in {GREET_TIMEOUT_S:.0f} s. "
            "It is paused, overloaded or no drafter: see its log."
        )

    def measure(self, samples: Sequence[Sample], gamma: int) -> PairMeasurement:
        """The first sample runs alone and the others together, which times two sizes of step."""
        deadline, depth = time.monotonic() + MEASURE_TIMEOUT_S, gamma - 1
        requests = [
            _Request(number, answer[1:], prompt + answer[:1])
            for number, (prompt, answer) in enumerate(samples)
        ]
        for batch in (requests[:1], requests[1:]):
            first_round = self._round
            while batch and self._run_round(batch, depth, deadline):
                if self._round - first_round >= _ROUNDS_WITHOUT_ANSWER:
                    batch = [request for request in batch if len(request.answer) >= depth]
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

    def close(self) -> None:
        self._send_hello(parting=True)
        self._link.close()

    def _send_hello(self, parting: bool) -> None:
        tokenizer = self._spec.tokenizer_fingerprint
        hello = Hello(tokenizer, self._vocabulary, self._round, [], self._instance, None, parting)
        self._link.send(0, wire.encode(hello))

    def _run_round(self, batch: Sequence[_Request], depth: int, deadline: float) -> bool:
        """False if the drafter had no time or no room for it."""
        self._round += 1
        updates = [Update(r.number, r.sent, r.unsent, depth) for r in batch]
        order = Order(wait=True, takes_turns=True)  # so that the prompts are waited for too
        asked = time.monotonic()
        self._link.send(0, wire.encode(Sync(self._round, updates, order)))
        drafts = (reply for reply in self._replies(deadline) if isinstance(reply, Drafts))
        reply = next((d for d in drafts if d.round == self._round and d.stage >= Stage.READY), None)
        if reply is None:
            return False
        worked = reply.work.prefill_seconds + sum(seconds for _, seconds in reply.work.steps)
        self._link_seconds.append(max(0.0, time.monotonic() - asked - worked))
        for sequences, seconds in reply.work.steps:
            self._steps[sequences].append(seconds)
        chains = {draft.request: draft.chains[0].tokens for draft in reply.drafts if draft.chains}
        for request in batch:
            if request.number not in chains:
                return False
            self._commit(request, chains[request.number][:depth])
        return True

    def _commit(self, request: _Request, drafts: list[int]) -> None:
        request.sent += len(request.unsent)
        if drafts and len(request.answer) >= len(drafts):
            accepted = common_prefix(drafts, request.answer)
            self._runs.append((len(drafts), accepted))
            request.unsent = request.answer[: accepted + 1]
            request.answer = request.answer[accepted + 1 :]
        else:  # only the steps are timed
            request.unsent, request.answer = drafts or request.unsent[-1:], []

    def _replies(self, deadline: float) -> Iterator[ToTarget]:
        while (left := deadline - time.monotonic()) > 0:
            for _, frame in self._link.receive(left):
                try:
                    yield wire.decode_for_target(frame)
                except wire.VersionError:
                    older = "drafter" if frame[0] < wire.VERSION else "target"
                    raise UsageError(
                        f"The drafter at {self._address} speaks protocol version {frame[0]}, "
                        f"and the target {wire.VERSION}. Upgrade spectre on the {older}."
                    ) from None
                except wire.BadFrameError:
                    continue
