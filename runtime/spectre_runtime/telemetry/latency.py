"""Percentiles of recent latencies, from counts in buckets so that replicas can be added up."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import log2

from spectre_runtime.telemetry.snapshot import LATENCY_WINDOW_S, Latency

_BUCKETS_PER_DOUBLING = 16  # a bucket's middle is within 2.2% of all that it holds
_SHORTEST_MS = 0.01
_SLOT_S = 5.0


class RecentLatencies:
    """One thread adds, and another may read at any time."""

    def __init__(self) -> None:
        slots = int(LATENCY_WINDOW_S / _SLOT_S) + 1
        self._slots: deque[tuple[float, Counter[int]]] = deque(maxlen=slots)

    def add(self, seconds: float, times: int, now: float) -> None:
        if not self._slots or now - self._slots[-1][0] >= _SLOT_S:
            self._slots.append((now, Counter()))
        bucket = round(_BUCKETS_PER_DOUBLING * log2(max(1000 * seconds, _SHORTEST_MS)))
        self._slots[-1][1][bucket] += times

    def summary(self, now: float) -> Latency:
        slots = list(self._slots)
        return pooled(dict(counts) for began, counts in slots if now - began < LATENCY_WINDOW_S)


def pooled(histograms: Iterable[Mapping[int, int]]) -> Latency:
    counts: Counter[int] = Counter()
    for histogram in histograms:
        counts.update(histogram)
    if not counts:
        return Latency()
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))

    def percentile(share: float) -> float:
        return 2 ** (buckets[bisect_left(ranks, share * ranks[-1])] / _BUCKETS_PER_DOUBLING)

    return Latency(percentile(0.5), percentile(0.99), dict(counts))
