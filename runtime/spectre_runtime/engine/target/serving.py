"""What clients see of the target: tokens, latencies and the queue."""

import time
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX

from spectre_runtime.control.average import Average
from spectre_runtime.telemetry.snapshot import Target, Totals
from spectre_runtime.telemetry.window import Window


class Serving:
    def __init__(self, model: str, kv_capacity: int, totals: Totals) -> None:
        self._model = model
        self._kv_capacity = kv_capacity
        self._totals = totals
        self._load = (0, 0, 0)
        self._tokens = Window()
        self._first_token, self._later_tokens = Average(16), Average(128)
        self._last_output: dict[Any, float] = {}

    def load(self, running: int, queued: int, kv_tokens: int) -> None:
        self._load = (running, queued, kv_tokens)

    def output(self, req: Any, appended: int) -> None:
        """Count what the client gets, which is less than a run that passes a stop."""
        before = len(req.output_ids) - appended
        visible = (len(req.output_ids) if req.finished_len is None else req.finished_len) - before
        if visible <= 0 or req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            return
        now = time.perf_counter()
        self._totals.tokens += visible
        self._tokens.add(visible, now)
        if before == 0:
            self._totals.requests += 1
            self._first_token.add(now - req.time_stats.wait_queue_entry_time)
        elif req in self._last_output:
            self._later_tokens.add((now - self._last_output[req]) / visible, visible)
        self._last_output[req] = now

    def forget(self, req: Any) -> None:
        self._last_output.pop(req, None)

    def target(self) -> Target:
        running, queued, kv_tokens = self._load
        return Target(
            model=self._model,
            running=running,
            queued=queued,
            kv_tokens=kv_tokens,
            kv_capacity=self._kv_capacity,
            tokens_per_s=self._tokens.per_second(time.perf_counter()),
            ttft_ms=self._first_token.milliseconds,
            tpot_ms=self._later_tokens.milliseconds,
        )
