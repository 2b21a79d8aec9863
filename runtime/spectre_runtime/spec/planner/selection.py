"""Which drafts to wait for and which to verify, from their gains alone, whatever their source.

A request's `gains` hold each draft's chance of being committed, which falls along its chain.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

from spectre_runtime.spec.planner.forecast import Conditions

Gains = Sequence[float]


class Selection(NamedTuple):
    counts: list[int]  # of each request's drafts
    rate: float  # tokens a second


def best_pass(
    conditions: Conditions, gains: Sequence[Gains], widths: Sequence[int], wait: float
) -> Selection:
    """The drafts that are worth their place in the pass."""
    batch = conditions.batch

    def rate(accepted: float, verified: int) -> float:
        return (batch + accepted) / (conditions.verify(verified) + wait)

    if not conditions.pass_sizes:
        totals = [0.0, *accumulate(map(sum, zip_longest(*gains, fillvalue=0.0)))]
        rates = {w: rate(totals[min(w, len(totals)) - 1], batch * w) for w in widths}
        width = max(rates, key=rates.__getitem__)
        return Selection([min(len(chain), width - 1) for chain in gains], rates[width])

    ranked = sorted(
        ((gain, row) for row, chain in enumerate(gains) for gain in chain), reverse=True
    )
    totals = [0.0, *accumulate(gain for gain, _ in ranked)]
    sizes = [size - batch for size in conditions.pass_sizes if 0 < size - batch < len(ranked)]
    rates = {n: rate(totals[n], batch + n) for n in [0, *sizes, len(ranked)]}
    count = max(rates, key=rates.__getitem__)
    counts = [0] * len(gains)
    for _, row in ranked[:count]:
        counts[row] += 1
    return Selection(counts, rates[count])


def drafts_to_verify(
    conditions: Conditions, gains: Sequence[Gains], widths: Sequence[int], wait: float
) -> list[int]:
    return best_pass(conditions, gains, widths, wait).counts


def rows_to_ask(
    conditions: Conditions,
    held: Sequence[Gains],
    expected: Sequence[Gains],
    widths: Sequence[int],
    wait: Callable[[list[int]], float],
) -> tuple[list[int], float]:
    """The rows for which a source's `expected` drafts repay the wait, and the rate then.

    `held` are the drafts at hand. `wait` gives the seconds for which these rows would be waited.
    """
    without = best_pass(conditions, held, widths, 0.0).rate
    rows = [row for row in range(len(held)) if sum(expected[row]) > sum(held[row])]
    if not rows:
        return [], without
    merged = list(held)
    for row in rows:
        merged[row] = expected[row]
    with_wait = best_pass(conditions, merged, widths, wait(rows)).rate
    return (rows, with_wait) if with_wait > without else ([], without)
