"""Shares a server's scheduler between its own requests and the targets that it drafts for."""

import os
import secrets
import time
from contextlib import nullcontext
from types import SimpleNamespace

import zmq
from sglang.srt.managers.schedule_batch import NextBatchPlan, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler

from spectre_runtime.engine.cpu.threads import threads_asleep
from spectre_runtime.engine.drafter.model import SglangDraftModel
from spectre_runtime.engine.drafter.status import fixed_status, publish_status
from spectre_runtime.engine.passes.device import SPIN_S, describe_device
from spectre_runtime.engine.passes.graphs import has_graphs
from spectre_runtime.engine.passes.pools import kv_tokens_in_use
from spectre_runtime.engine.startup.fatal import announce, fatal
from spectre_runtime.estimators.average import Average
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.drafter_end import TARGET_EXPIRY_S, DrafterEnd
from spectre_runtime.link.protocol.messages import MAX_CONTEXT, DrafterLoad, Identity
from spectre_runtime.link.protocol.priority import Priority, has_time_for_branches
from spectre_runtime.link.protocol.wait_budget import BOUND_S
from spectre_runtime.link.transport import control
from spectre_runtime.link.transport.sockets import DrafterSocket
from spectre_runtime.telemetry.drafter.stats import DrafterStats
from spectre_runtime.telemetry.window import Window
from spectre_runtime.worker_spec import LINK_SECRET_VARIABLE, DrafterSpec

_LONGEST_STEP_HALF_LIFE_S = 10.0
_SPINS = 64  # polls of the link for each poll of the server's own requests
_HOUSEKEEPING_S = 1.0  # as often as an idle SGLang wakes
_DRAIN_POLL_S = 0.001
_DRAFTING = SimpleNamespace(reqs=(), batch_size=lambda: 0)  # where the watchdog expects a batch


class DraftService:
    def __init__(self, scheduler: Scheduler, spec: DrafterSpec) -> None:
        self._scheduler = scheduler
        model = SglangDraftModel(scheduler, spec.draft_kv_share, spec.fast_paths)
        self.cache = model.cache
        identity = Identity(
            instance=secrets.randbits(60),
            model=spec.model[-256:],
            url=spec.url,
            device=describe_device(spec.device, only_current=spec.is_borrowed),
            context=min(scheduler.max_req_len, model.kv_cap, MAX_CONTEXT),
            quick_prefill=model.quick_prefill,
            fallbacks=tuple(model.fallbacks),
            express=model.has_bursts,
            kv_read=model.cache.kv_read,
        )
        self._end = DrafterEnd(model, identity, spec.tokenizer_fingerprint, self._load)
        self._priority = Priority(spec.native_every)
        try:
            self._socket = DrafterSocket(spec.listen, os.environ.get(LINK_SECRET_VARIABLE))
        except zmq.ZMQError as error:
            fatal(f"cannot listen on {spec.listen} ({error.strerror}). Choose another address.")
        if scheduler.idle_sleeper is not None:
            for source in self._socket.sources:
                scheduler.idle_sleeper.poller.register(source, zmq.POLLIN)
        self._spin_s = SPIN_S if has_graphs(scheduler.tp_worker.model_runner) else 0.0
        self._while_asleep = threads_asleep if spec.device == "cpu" else nullcontext
        self._last_step = self._next_expiry = 0.0
        self.has_work = False
        self._must_drain = self._is_drained = False
        try:
            control.serve(control.drain_name(spec.listen), self._request_drain)
        except OSError as error:
            announce(f"its targets will not be told before it stops ({error.strerror})")
        self._native_step = Average(32)
        self._draft_time, self._native_time, self._native_tokens = Window(), Window(), Window()
        self._native_since: float | None = None
        self._longest_step, self._longest_step_at = 0.0, 0.0
        self._native_delay = 0.0
        link = self._socket.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        fixed = fixed_status(spec, identity, link, scheduler.max_total_num_tokens, model.kv_cap)
        self._stats = DrafterStats(fixed, self._end, self._draft_time, self._native_time)
        publish_status(self._stats, identity, spec.run_dir)

    def before_native_step(self, running: ScheduleBatch) -> None:
        """Draft for up to K steps, and leave room for the native batch's next tokens."""
        now = time.monotonic()
        if self._native_since is not None:
            self._spent(self._native_time, self._native_since, now)
            self._native_step.add(min(now - self._native_since, BOUND_S))
        if now >= self._next_expiry:
            self._next_expiry = now + _HOUSEKEEPING_S
            self._end.expire(now)
            self._socket.close_silent(TARGET_EXPIRY_S)
            self._stats.record_load(self._load())
        self._draft()
        self._native_delay = time.monotonic() - now
        scheduler = self._scheduler
        needed = scheduler.page_size * (running.batch_size() + len(scheduler.waiting_queue))
        if scheduler.chunked_req is not None:
            needed += scheduler.chunked_prefill_size
        while self.cache.held_tokens and self._free_tokens() < needed and self._shed():
            running.batch_is_full = False
        if self.cache.give_back():
            running.batch_is_full = False

    def after_scheduling(self, plan: NextBatchPlan) -> None:
        self._priority.native_had_its_turn()
        batch, running = plan.batch_to_run, plan.running_batch
        self._native_since = time.monotonic() if batch else None
        if batch:
            self._native_tokens.add(batch.batch_size(), time.monotonic())
            self._stats.record_native_step(self._native_delay)
        held_back = bool(self._scheduler.waiting_queue) and (running.batch_is_full or not batch)
        self._end.admitting = not held_back
        if held_back and self._shed():
            running.batch_is_full = False

    def draft_while_idle(self) -> None:
        """In place of the scheduler's sleep, so that a request for drafts skips its whole loop.

        Returns when the server's own work arrives, and now and then for its housekeeping.
        """
        poller, until = self._scheduler.idle_sleeper.poller, time.monotonic() + _HOUSEKEEPING_S
        # Housekeeping follows a step if it can, so that the target is busy meanwhile.
        while self.cache.held_rows and self._last_step < until:
            now = time.monotonic()
            if now > until + _HOUSEKEEPING_S:
                return
            spins = self.has_work or now - self._last_step < self._spin_s
            with nullcontext() if spins else self._while_asleep():
                ready = poller.poll(0 if spins else int(1e3 * _HOUSEKEEPING_S))
            if any(source not in self._socket.sources for source, _ in ready):
                return
            self._priority.native_had_its_turn()
            self._draft(_SPINS if spins and not (ready or self.has_work) else 1)

    def finish_drain(self) -> None:
        """The scheduler is about to end. Until then it serves the targets that have yet to part."""
        self._must_drain, deadline = True, time.monotonic() + control.DRAIN_TIMEOUT_S
        while not self._is_drained and time.monotonic() < deadline:
            self._priority.native_had_its_turn()
            self._draft()
            time.sleep(0 if self.has_work else _DRAIN_POLL_S)

    def forget_everything(self) -> None:
        self._end.forget_requests()
        self.cache.give_back(everything=True)

    def _draft(self, max_polls: int = 1) -> None:
        """`max_polls`: how often to poll for frames before giving up."""
        scheduler = self._scheduler
        # SGLang's watchdog tells a hung pass from an idle server by this and by `forward_ct`.
        native_batch, scheduler.cur_batch_for_debug = scheduler.cur_batch_for_debug, _DRAFTING
        arrived = any(self._exchange() for _ in range(max_polls))
        self.has_work |= arrived  # until a step finds none
        natives = scheduler.running_batch.batch_size() + len(scheduler.waiting_queue)
        share = self._draft_time.per_second(time.monotonic()) if natives else 0.0
        may_branch = has_time_for_branches(natives, share)
        while self.has_work and (allowed := self._priority.draft_steps_allowed()):
            started = self._end.now = time.monotonic()
            steps = self._end.step(allowed, may_branch)
            self.has_work = bool(steps)
            if not steps:
                break
            self._reply()
            self._drafted(steps, started)
            self._exchange()
        scheduler.cur_batch_for_debug = native_batch
        if self._must_drain:
            self._drain()

    def _request_drain(self, topic: str, body: bytes) -> bytes:
        """From another thread."""
        self._must_drain = True
        return b"drained" if self._is_drained else b"draining"

    def _drain(self) -> None:
        if not self._end.is_draining:
            self._end.drain()
            self._send()
        self._is_drained = all(map(self._socket.has_closed, self._end.peers))

    def _exchange(self) -> bool:
        frames = self._socket.receive()
        for sender, frame in frames:
            started = time.monotonic()
            steps = self._end.receive(sender, frame, started)
            self._send()
            if steps:
                self._drafted(steps, started)
        if frames:
            self._reply()
        return bool(frames)

    def _drafted(self, steps: int, started: float) -> None:
        self._scheduler.forward_ct += 1
        self._priority.drafted(steps)
        self._last_step = time.monotonic()
        self._spent(self._draft_time, started, self._last_step)

    def _reply(self) -> None:
        self._end.collect_replies()
        self._send()

    def _send(self) -> None:
        for target, message in self._end.outbox:
            self._socket.send(target, wire.encode(message))
        for target, message in self._end.outbox:  # once no target waits for it
            self._stats.record_reply(target, message)
        self._end.outbox.clear()

    def _shed(self) -> bool:
        freed = self.cache.give_back(everything=True) or self._end.shed()
        self.cache.give_back(everything=True)
        self._reply()
        return freed

    def _free_tokens(self) -> int:
        return self._scheduler.max_total_num_tokens - kv_tokens_in_use(self._scheduler)

    def _spent(self, window: Window, started: float, now: float) -> None:
        window.add(now - started, now)
        # No target waits out a step as long as the bound, and it was probably a stall.
        if self._recent_longest_step(now) < now - started < BOUND_S:
            self._longest_step, self._longest_step_at = now - started, now

    def _recent_longest_step(self, now: float) -> float:
        age = now - self._longest_step_at
        return self._longest_step * 0.5 ** (age / _LONGEST_STEP_HALF_LIFE_S)

    def _load(self) -> DrafterLoad:
        scheduler, now = self._scheduler, time.monotonic()
        return DrafterLoad(
            native_running=sum(not req.finished() for req in scheduler.running_batch.reqs),
            native_queued=len(scheduler.waiting_queue),
            native_tokens_per_s=self._native_tokens.per_second(now),
            native_kv_tokens=max(0, kv_tokens_in_use(scheduler) - self.cache.held_tokens),
            native_time_share=min(1.0, self._native_time.per_second(now)),
            draft_requests=sum(len(peer.streams) for peer in self._end.peers.values()),
            draft_kv_tokens=self.cache.held_tokens,
            draft_time_share=min(1.0, self._draft_time.per_second(now)),
            kv_capacity=scheduler.max_total_num_tokens,
            longest_step=self._recent_longest_step(now),
            bad_frames=self._end.bad_frames,
            native_step=self._native_step.get(0.0),
        )
