"""Rank 0's part: it owns the link, the clock and the plan, and follows SGLang's requests."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import zmq
from sglang.srt.runtime_context import get_exec

from spectre_runtime.engine.device import SPIN_S, Stopwatch
from spectre_runtime.engine.pools import kv_tokens_in_use
from spectre_runtime.engine.target.host_time import HostTime
from spectre_runtime.engine.target.serving import Serving
from spectre_runtime.protocol.request import Request
from spectre_runtime.rounds.assembly import Verifier, build_conductor
from spectre_runtime.rounds.conductor import Round
from spectre_runtime.rounds.console import answer
from spectre_runtime.transport.console import serve_console
from spectre_runtime.transport.sockets import TargetSockets
from spectre_runtime.worker_spec import LINK_SECRET_VARIABLE, TargetSpec


@dataclass
class _InFlight:
    """A pass whose tokens may still be on their way from the device."""

    stopwatch: Stopwatch
    tokens: torch.Tensor
    on_arrival: Callable[[list[Any], float], None]


class Director:
    def __init__(self, scheduler: Any, spec: TargetSpec, verifier: Verifier) -> None:
        self._scheduler = scheduler
        secret, spin_s = os.environ.get(LINK_SECRET_VARIABLE), SPIN_S if verifier.graphs else 0.0
        link = TargetSockets(spec.draft_endpoints, secret, spin_s)
        if scheduler.idle_sleeper is not None:
            for source in link.sources:
                scheduler.idle_sleeper.poller.register(source, zmq.POLLIN)
        self._conductor = conductor = build_conductor(spec, verifier, link, time.time)
        self._serving = serving = Serving(
            spec.model, scheduler.max_total_num_tokens, conductor.tally.totals
        )
        self._host_time = HostTime(conductor.tally.totals.seconds)
        link.on_spin = self._host_time.waited
        self._requests: dict[Any, Request | None] = {}  # by SGLang's Req; None decodes plainly
        self._in_flight: deque[_InFlight] = deque()
        self._round_before: Stopwatch | None = None  # if nothing else has run since
        self._logged = (0, 0)  # drafts verified and accepted
        serve_console(
            spec.run_dir, lambda topic, body: answer(conductor, spec, serving.target, topic, body)
        )

    def before_prefill(self, batch: Any) -> None:
        self._host_time.interrupted()
        self._settle(block=False)
        opened = [self._open(req) for req in batch.reqs if req not in self._requests]
        if requests := [request for request in opened if request is not None]:
            self._conductor.announce(requests, len(self._requests))
        self._look_at_scheduler()

    def prefilled(self, batch: Any, tokens: torch.Tensor, stopwatch: Stopwatch) -> None:
        # What follows any chunk but a prompt's last is not a token of the answer.
        requests = [
            self._requests[req] if req.extend_end == len(req.full_untruncated_fill_ids) else None
            for req in batch.reqs
        ]
        totals = self._conductor.tally.totals
        totals.prefill_tokens += batch.extend_num_tokens

        def commit(first_tokens: list[int], seconds: float) -> None:
            totals.seconds.prefill += seconds
            self._conductor.drafters.exchange()
            for request, token in zip(requests, first_tokens, strict=True):
                if request is not None:
                    request.commit([token])
            self._round_before = None

        self._launched(stopwatch, tokens, commit)

    def next_round(
        self,
        batch: Any,
        has_graph: Callable[[int], bool] = lambda _: False,
        asks_first: bool = False,
    ) -> Round:
        """With its drafts, unless its pass is to be prepared ahead of them.

        `has_graph` says whether a pass of some width can be. `asks_first`: even then, wait for the
        last pass and ask for drafts now.
        """
        self._host_time.round_begins()
        with self._host_time:
            self._settle(block=False)
            self._look_at_scheduler()
            planned = self._conductor.prepare([self._requests.get(req) for req in batch.reqs])
            planned.prepared_ahead = planned.waits and has_graph(planned.width)
            if planned.prepared_ahead and (asks_first or not self._in_flight):
                self._conductor.ask(planned, self._await_last_pass)
        if not planned.prepared_ahead:
            self.gather_drafts(planned)
        return planned

    def gather_drafts(self, planned: Round) -> None:
        with self._host_time:
            self._conductor.ask(planned, self._await_last_pass)
            self._conductor.collect(planned)

    def launched(self, planned: Round) -> None:
        with self._host_time:
            self._conductor.launched(planned)

    def verified(self, done: Round, runs: torch.Tensor, stopwatch: Stopwatch) -> None:
        """Each row of `runs` is a length, then the sampled tokens."""

        def commit(rows: list[list[int]], seconds: float) -> None:
            before, self._round_before = self._round_before, stopwatch
            overhead = max(0.0, stopwatch.gap_after(before) - done.wait) if before else 0.0
            self._conductor.finish(done, [row[1 : 1 + row[0]] for row in rows], seconds, overhead)

        with self._host_time:
            self._launched(stopwatch, runs, commit)
        self._host_time.round_ends()

    def await_device(self, event: Any) -> None:
        self._host_time.wait(event.synchronize)

    def accept_rate_since_last_asked(self) -> float:
        totals = self._conductor.tally.totals
        (drafted, accepted), self._logged = self._logged, (totals.drafted, totals.accepted)
        return (totals.accepted - accepted) / max(1, totals.drafted - drafted)

    def output(self, req: Any, appended: int) -> None:
        with self._host_time:
            self._serving.output(req, appended)

    def release(self, req: Any) -> None:
        self._serving.forget(req)
        if request := self._requests.pop(req, None):
            self._conductor.close(request)

    def idle(self) -> None:
        self._host_time.interrupted()
        self._settle(block=True)
        self._round_before = None
        self._conductor.drafters.exchange(idle=True)
        self._look_at_scheduler()

    def _await_last_pass(self) -> None:
        self._settle(block=True)

    def _open(self, req: Any) -> Request | None:
        reason = _reason_to_decode_plainly(req)
        request = None
        if reason is None:
            prompt = len(req.origin_input_ids)
            limit = prompt + req.sampling_params.max_new_tokens
            request = self._conductor.open([*req.origin_input_ids, *req.output_ids], prompt, limit)
        elif not req.output_ids:  # else it was counted before its retraction
            totals = self._conductor.tally.totals
            counts = totals.plain_requests
            totals.plain_requests = counts | {reason: counts.get(reason, 0) + 1}
        self._requests[req] = request
        return request

    def _launched(
        self, stopwatch: Stopwatch, tokens: torch.Tensor, on_arrival: Callable[[Any, float], None]
    ) -> None:
        on_host = tokens.to("cpu", non_blocking=True)
        stopwatch.stop()  # behind the copy, so its event vouches for both
        self._in_flight.append(_InFlight(stopwatch, on_host, on_arrival))
        self._settle(block=not self._scheduler.enable_overlap)  # the scheduler would wait next

    def _settle(self, block: bool) -> None:
        """Only a round that needs drafts blocks, so plain rounds keep the device's overlap."""
        while self._in_flight and (block or self._in_flight[0].stopwatch.is_done()):
            arrived = self._in_flight.popleft()
            if block:  # drafts that come meanwhile are then read by the time the pass ends
                self._conductor.drafters.listen(until=arrived.stopwatch.is_done)
            seconds = self._host_time.wait(arrived.stopwatch.seconds)
            arrived.on_arrival(arrived.tokens.tolist(), seconds)

    def _look_at_scheduler(self) -> None:
        scheduler = self._scheduler
        self._serving.load(
            len(self._requests), len(scheduler.waiting_queue), kv_tokens_in_use(scheduler)
        )


def _reason_to_decode_plainly(req: Any) -> str | None:
    if req.custom_logit_processor and get_exec().features.enable_custom_logit_processor:
        return "custom_logit_processor"  # it may keep state, or read the tokens so far
    if req.multimodal_inputs is not None:
        return "multimodal_input"
    if req.input_embeds is not None:
        return "input_embeddings"
    if req.grammar is not None and get_exec().kernel.grammar_backend == "outlines":
        return "grammar_without_rollback"
    return None
