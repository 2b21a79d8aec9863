"""The target's throughput, latencies and queue, as its clients see them."""

import time

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.schedule_batch import Req

from spectre_runtime.estimators.average import Average
from spectre_runtime.telemetry.snapshot import Target, Totals
from spectre_runtime.telemetry.window import Window


class ServingStats:
    def __init__(self, model: str, kv_capacity: int, totals: Totals) -> None:
        self._model = model
        self._kv_capacity = kv_capacity
        self._totals = totals
        self._running = self._queued = self._kv_tokens = 0
        self._tokens = Window()
        self._ttft, self._tpot = Average(16), Average(128)
        self._last_output_time: dict[Req, float] = {}

    def record_load(self, running: int, queued: int, kv_tokens: int) -> None:
        self._running, self._queued, self._kv_tokens = running, queued, kv_tokens

    def record_output(self, req: Req, num_new_tokens: int) -> None:
        """Counts the tokens that the client gets, and not those past a stop."""
        before = len(req.output_ids) - num_new_tokens
        visible = (len(req.output_ids) if req.finished_len is None else req.finished_len) - before
        if visible <= 0 or req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            return
        now = time.perf_counter()
        self._totals.tokens += visible
        self._tokens.add(visible, now)
        if before == 0:
            self._totals.requests += 1
            self._ttft.add(now - req.time_stats.wait_queue_entry_time)
        elif req in self._last_output_time:
            self._tpot.add((now - self._last_output_time[req]) / visible, visible)
        self._last_output_time[req] = now

    def forget(self, req: Req) -> None:
        self._last_output_time.pop(req, None)

    def snapshot(self) -> Target:
        return Target(
            model=self._model,
            running=self._running,
            queued=self._queued,
            kv_tokens=self._kv_tokens,
            kv_capacity=self._kv_capacity,
            tokens_per_s=self._tokens.per_second(time.perf_counter()),
            ttft_ms=self._ttft.milliseconds,
            tpot_ms=self._tpot.milliseconds,
        )
