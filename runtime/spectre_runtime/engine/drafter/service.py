"""Shares a server's scheduler between its own requests and the targets that it drafts for."""

import os
import secrets
import time
from typing import Any

import zmq

from spectre_runtime.control.priority import Priority, has_time_for_branches
from spectre_runtime.engine.device import describe_device
from spectre_runtime.engine.drafter.model import SglangDraftModel
from spectre_runtime.engine.fatal import fatal
from spectre_runtime.engine.pools import kv_tokens_in_use, require_plain_kv
from spectre_runtime.protocol import wire
from spectre_runtime.protocol.drafter_end import DrafterEnd
from spectre_runtime.protocol.messages import MAX_CONTEXT, Identity, Load
from spectre_runtime.telemetry.window import Window
from spectre_runtime.transport.sockets import DrafterSocket
from spectre_runtime.worker_spec import LINK_SECRET_VARIABLE, DrafterSpec

_LONGEST_STEP_HALF_LIFE_S = 10.0


class DraftService:
    def __init__(self, scheduler: Any, spec: DrafterSpec) -> None:
        require_plain_kv(scheduler, spec.model)
        self._scheduler = scheduler
        self.model = model = SglangDraftModel(scheduler, spec.draft_kv_share)
        identity = Identity(
            instance=secrets.randbits(60),
            model=spec.model[-256:],
            url=spec.url,
            device=describe_device(spec.device),
            context=min(scheduler.max_req_len, model.kv_cap, MAX_CONTEXT),
            quick_prefill=model.quick_prefill,
        )
        self._end = DrafterEnd(model, identity, spec.tokenizer_fingerprint, self._load)
        self._priority = Priority(spec.native_every)
        try:
            self._socket = DrafterSocket(spec.listen, os.environ.get(LINK_SECRET_VARIABLE))
        except zmq.ZMQError as error:
            fatal(f"cannot listen on {spec.listen} ({error.strerror}). Choose another address.")
        if scheduler.idle_sleeper is not None:
            scheduler.idle_sleeper.poller.register(self._socket.socket, zmq.POLLIN)
        self.has_work = False
        self._draft_time, self._native_time, self._native_tokens = Window(), Window(), Window()
        self._native_since: float | None = None
        self._longest_step, self._longest_step_at = 0.0, 0.0

    def before_native_step(self, running: Any) -> None:
        """Draft for up to K steps, and leave room for the native batch's next tokens."""
        now = time.monotonic()
        if self._native_since is not None:
            self._spent(self._native_time, self._native_since, now)
        self._end.expire(now)
        self._draft()
        scheduler, model = self._scheduler, self.model
        needed = scheduler.page_size * (running.batch_size() + len(scheduler.waiting_queue))
        if scheduler.chunked_req is not None:
            needed += scheduler.chunked_prefill_size
        while model.held_tokens and self._free_tokens() < needed and self._shed():
            running.batch_is_full = False
        if model.give_back():
            running.batch_is_full = False

    def after_scheduling(self, plan: Any) -> None:
        self._priority.native_had_its_turn()
        batch, running = plan.batch_to_run, plan.running_batch
        self._native_since = time.monotonic() if batch else None
        if batch:
            self._native_tokens.add(batch.batch_size(), time.monotonic())
        held_back = bool(self._scheduler.waiting_queue) and (running.batch_is_full or not batch)
        self._end.admitting = not held_back
        if held_back and self._shed():
            running.batch_is_full = False

    def forget_everything(self) -> None:
        self._end.forget_requests()
        self.model.give_back(everything=True)

    def _draft(self) -> None:
        scheduler = self._scheduler
        may_branch = has_time_for_branches(
            native_requests=scheduler.running_batch.batch_size() + len(scheduler.waiting_queue),
            draft_share=self._draft_time.per_second(time.monotonic()),
        )
        self._exchange()
        while allowed := self._priority.draft_steps_allowed():
            started = time.monotonic()
            # SGLang's watchdog looks at these two to tell a hung pass from an idle server.
            native_batch, scheduler.cur_batch_for_debug = scheduler.cur_batch_for_debug, _DRAFTING
            steps = self._end.step(allowed, may_branch)
            scheduler.cur_batch_for_debug = native_batch
            self.has_work = bool(steps)
            if not steps:
                return
            scheduler.forward_ct += 1
            self._priority.drafted(steps)
            self._spent(self._draft_time, started, time.monotonic())
            self._reply()
            self._exchange()

    def _exchange(self) -> None:
        if frames := self._socket.receive():
            for sender, frame in frames:
                self._end.receive(sender, frame, time.monotonic())
            self._reply()

    def _reply(self) -> None:
        self._end.collect_replies()
        for target, message in self._end.outbox:
            self._socket.send(target, wire.encode(message))
        self._end.outbox.clear()

    def _shed(self) -> bool:
        freed = self.model.give_back(everything=True) or self._end.shed()
        self.model.give_back(everything=True)
        self._reply()
        return freed

    def _free_tokens(self) -> int:
        return self._scheduler.max_total_num_tokens - kv_tokens_in_use(self._scheduler)

    def _spent(self, window: Window, started: float, now: float) -> None:
        window.add(now - started, now)
        if now - started > self._recent_longest_step(now):
            self._longest_step, self._longest_step_at = now - started, now

    def _recent_longest_step(self, now: float) -> float:
        age = now - self._longest_step_at
        return self._longest_step * 0.5 ** (age / _LONGEST_STEP_HALF_LIFE_S)

    def _load(self) -> Load:
        scheduler, now = self._scheduler, time.monotonic()
        return Load(
            native_running=sum(not req.finished() for req in scheduler.running_batch.reqs),
            native_queued=len(scheduler.waiting_queue),
            native_tokens_per_s=self._native_tokens.per_second(now),
            native_kv_tokens=max(0, kv_tokens_in_use(scheduler) - self.model.held_tokens),
            native_time_share=min(1.0, self._native_time.per_second(now)),
            draft_requests=sum(len(peer.streams) for peer in self._end.peers.values()),
            draft_kv_tokens=self.model.held_tokens,
            draft_time_share=min(1.0, self._draft_time.per_second(now)),
            kv_capacity=scheduler.max_total_num_tokens,
            longest_step=self._recent_longest_step(now),
            bad_frames=self._end.bad_frames,
        )


class _Drafting:
    """Stands where the watchdog expects a batch."""

    reqs = ()

    def batch_size(self) -> int:
        return 0


_DRAFTING = _Drafting()
