"""Traffic on the drafters' own API, beside the target's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.dataset import builtin_dataset
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import MAX_REQUESTS, Load, Traffic
from spectre_runtime.measure.service import Service, summarize
from spectre_runtime.measure.stream import Generation


@dataclass(frozen=True)
class NativeRate:
    amount: float
    is_share: bool = False  # of the drafter's capacity; otherwise requests a second


def parse_native_rate(text: str) -> NativeRate:
    try:
        amount = float(text.removesuffix("%"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise UsageError(
            f"--native-qps cannot be {text!r}. Give requests a second, such as 2, "
            "or a share of the drafter's capacity, such as 10%."
        )
    return NativeRate(amount / 100, True) if amount and text.endswith("%") else NativeRate(amount)


@dataclass(frozen=True)
class NativeUsers:
    """They send the built-in prompts and take answers of one length, so a rate is a fixed load."""

    drafters: Sequence[Endpoint]
    rates: Sequence[NativeRate]
    max_tokens: int = 32
    capacity_qps: float | None = None  # of one drafter; measured when a share needs it
    capacity_concurrency: int = 16

    def traffic(self, qps: float, seed: int) -> list[Traffic]:
        """Each drafter gets `qps`, with no end of its own."""
        load = Load(requests=MAX_REQUESTS, rate=qps)
        return [self._traffic(drafter, load, seed) for drafter in self.drafters if qps > 0]

    def measure_capacity(self) -> Service:
        """What the first drafter serves with a full batch and nothing to draft."""
        load = Load(requests=2 * self.capacity_concurrency, concurrency=self.capacity_concurrency)
        traffic = self._traffic(self.drafters[0], load, seed=0).run()
        traffic.require_an_answer()
        return summarize(traffic.replies, traffic.seconds)

    def _traffic(self, drafter: Endpoint, load: Load, seed: int) -> Traffic:
        generation = Generation(max_tokens=self.max_tokens, ignore_eos=True, count_live=True)
        return Traffic(drafter, builtin_dataset().prompts, generation, load, seed)
