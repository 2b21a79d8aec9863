"""Which drafts to wait for and which to verify, from their gains alone, whatever their source.

A request's `gains` hold each draft's chance of being committed, which falls along its chain.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

from spectre_runtime.spec.planner.plan import PassCost

Gains = Sequence[float]


class BestPass(NamedTuple):
    counts: list[int]  # of each request's drafts
    rate: float  # tokens a second


def best_pass(
    cost: PassCost, gains: Sequence[Gains], widths: Sequence[int], wait: float
) -> BestPass:
    """The drafts that are worth their place in the pass."""
    batch = cost.batch

    def rate(accepted: float, verified: int) -> float:
        return (batch + accepted) / (cost.verify(verified) + wait)

    if not cost.pass_sizes:
        totals = [0.0, *accumulate(map(sum, zip_longest(*gains, fillvalue=0.0)))]
        rates = {w: rate(totals[min(w, len(totals)) - 1], batch * w) for w in widths}
        width = max(rates, key=rates.__getitem__)
        return BestPass([min(len(chain), width - 1) for chain in gains], rates[width])

    ranked = sorted(
        ((gain, row) for row, chain in enumerate(gains) for gain in chain), reverse=True
    )
    totals = [0.0, *accumulate(gain for gain, _ in ranked)]
    sizes = [size - batch for size in cost.pass_sizes if 0 < size - batch < len(ranked)]
    rates = {n: rate(totals[n], batch + n) for n in [0, *sizes, len(ranked)]}
    count = max(rates, key=rates.__getitem__)
    counts = [0] * len(gains)
    for _, row in ranked[:count]:
        counts[row] += 1
    return BestPass(counts, rates[count])


def rows_to_ask(
    cost: PassCost,
    held: Sequence[Gains],
    expected: Sequence[Gains],
    widths: Sequence[int],
    wait: Callable[[list[int]], float],
) -> list[int]:
    """The rows for which a source's `expected` drafts repay the wait.

    `held` are the drafts at hand. `wait` gives the seconds for which these rows would be waited.
    """
    without = best_pass(cost, held, widths, 0.0).rate
    rows = [row for row in range(len(held)) if sum(expected[row]) > sum(held[row])]
    if not rows:
        return []
    merged = list(held)
    for row in rows:
        merged[row] = expected[row]
    with_wait = best_pass(cost, merged, widths, wait(rows)).rate
    return rows if with_wait > without else []
