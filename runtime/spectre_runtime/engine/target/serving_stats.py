"""The target's throughput, latencies and queue, as its clients see them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.schedule_batch import Req

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.estimators.average import Average
from spectre_runtime.telemetry.latency import RecentLatencies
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
        self._first_token, self._between_tokens = RecentLatencies(), RecentLatencies()

    def record_load(self, running: int, queued: int, kv_tokens: int) -> None:
        self._running, self._queued, self._kv_tokens = running, queued, kv_tokens

    def record_output(self, reqs: Iterable[Req]) -> None:
        """Counts the tokens that clients get, and not those past a stop."""
        now, tokens = time.perf_counter(), 0
        runs: list[tuple[float, int]] = []  # when the request's last run came, and the new length
        for req in reqs:
            # Kept on the request, so that the pause of a retraction counts too.
            before, since = getattr(req, "spectre_output", (0, now))
            length = len(req.output_ids) if req.finished_len is None else req.finished_len
            if length <= before:
                continue
            if before:
                runs.append((since, length - before))
            elif req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
                continue
            else:
                self._record_first_token(req, now)
            req.spectre_output = length, now
            tokens += length - before
        self._totals.tokens += tokens
        self._tokens.add(tokens, now)
        for (since, run_len), requests in Counter(runs).items():  # few, whatever the batch size
            self._tpot.add((now - since) / run_len, run_len * requests)
            self._between_tokens.add((now - since) / run_len, run_len * requests, now)

    def snapshot(self) -> Target:
        now = time.perf_counter()
        return Target(
            model=self._model,
            running=self._running,
            queued=self._queued,
            kv_tokens=self._kv_tokens,
            kv_capacity=self._kv_capacity,
            tokens_per_s=self._tokens.per_second(now),
            ttft_ms=self._ttft.milliseconds,
            tpot_ms=self._tpot.milliseconds,
            first_token=self._first_token.summary(now),
            between_tokens=self._between_tokens.summary(now),
        )

    def _record_first_token(self, req: Req, now: float) -> None:
        arrived, taken = req.time_stats.created_time, req.time_stats.scheduler_recv_time
        # A client of /generate may claim any time of arrival.
        seconds = now - (arrived if 0 < arrived < taken else taken)
        self._ttft.add(seconds)
        self._first_token.add(seconds, 1, now)
        self._totals.requests += 1
        self._totals.prompt_tokens += len(req.origin_input_ids)
        self._totals.cached_tokens += req.cached_tokens


def _with_arrival_time(original: Callable[..., dict[str, Any]], times: object) -> dict[str, Any]:
    """A scheduler takes requests only between passes, so its own clock misses part of the wait."""
    return original(times) | {"created_time": getattr(times, "created_time", 0.0)}


HOOKS: Hooks = {Seam.SEND_REQUEST_TIMES: _with_arrival_time}
