"""Traffic on the drafters' own API, beside the target's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spectre_runtime.measure.dataset import builtin_dataset
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import MAX_REQUESTS, Load, Traffic
from spectre_runtime.measure.service import summarize
from spectre_runtime.measure.stream import Generation


class NativeRate(NamedTuple):
    amount: float
    is_share: bool  # of the drafter's capacity; otherwise requests a second


@dataclass(frozen=True)
class NativeUsers:
    """They send the built-in prompts and take answers of one length, so a rate is a fixed load."""

    drafters: Sequence[Endpoint]
    rates: Sequence[NativeRate]
    max_tokens: int
    capacity_qps: float | None  # of one drafter; measured when a share needs it
    capacity_concurrency: int

    def traffic(self, qps: float, seed: int) -> list[Traffic]:
        """Each drafter gets `qps`, with no end of its own."""
        load = Load(requests=MAX_REQUESTS, rate=qps)
        return [self._traffic(drafter, load, seed) for drafter in self.drafters if qps > 0]

    def measure_capacity(self) -> float:
        """The first drafter's requests a second with a full batch and nothing to draft."""
        load = Load(requests=2 * self.capacity_concurrency, concurrency=self.capacity_concurrency)
        traffic = self._traffic(self.drafters[0], load, seed=0).run().require_an_answer()
        return summarize(traffic.replies, traffic.seconds).requests_per_s

    def _traffic(self, drafter: Endpoint, load: Load, seed: int) -> Traffic:
        generation = Generation(max_tokens=self.max_tokens, ignore_eos=True, count_live=True)
        return Traffic(drafter, builtin_dataset().prompts, generation, load, seed)
