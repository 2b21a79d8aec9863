"""In plain rounds the drafter is asked for guesses now and then, to notice when it would pay."""

from collections.abc import Callable, Sequence
from math import ceil

from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.link.protocol.messages import Order, Stage
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.spec.sources.remote.auto_mode import PROBE_BUDGET, RemotePlan
from spectre_runtime.spec.sources.remote.policy import RemotePolicy
from spectre_runtime.spec.sources.remote.pool import capacity
from spectre_runtime.spec.sources.remote.prefill import prefill_load
from spectre_runtime.tuning import Tuning

_PROBED_REQUESTS = 2
_LONGEST_PAUSE_ROUNDS = 1024


class Probes:
    def __init__(self, policy: RemotePolicy) -> None:
        self._policy = policy
        self.paused_until = 0  # a round's number

    def is_due(self, plan: RemotePlan) -> bool:
        number, every = self._policy.stats.round_number, plan.probe_every
        return every > 0 and number >= self.paused_until and not number % every

    def send(
        self,
        requests: Sequence[RemoteRequest],
        tuning: Tuning,
        plan: RemotePlan,
        settle: Callable[[], None],
    ) -> float:
        """Ask for two guesses: a plain round scores the first, and the second times a step.

        A drafter with a device of its own works beside the pass in flight, whose token it guesses.
        Only one on the target's device is waited for. Returns the seconds waited.
        """
        drafters, policy = self._policy.drafters, self._policy
        if drafters.any_shares_device:
            if not drafters.may_wait(1):
                return 0.0
            settle()
        probed = requests[:_PROBED_REQUESTS]
        if policy.conditions.shared_device:  # the target waits, so it sends one short request
            room = max(map(capacity, drafters.ends))
            probed = [
                r for r in requests if prefill_load([r], tuning, room).backlog <= SHORT_PROMPT
            ][:1]
        groups = drafters.assign(probed, tuning)
        for end, group in groups.items():
            if not end.busy:
                shared = drafters.shares_device(end)
                order = Order(wait=shared, takes_turns=shared)
                wanted = [(request, 2) for request in group]
                end.sync(wanted, order, drafters.link.now(), drafters.budget.available)
        drafters.flush()
        wait = drafters.wait(filter(drafters.shares_device, groups), Stage.READY)
        # On a GPU most of a probe is the fixed cost of a prefill, which the plan leaves out.
        if plan.forecast and not policy.conditions.pass_sizes:
            pause = ceil(wait / (PROBE_BUDGET * plan.forecast.verify))
            pause = min(pause, _LONGEST_PAUSE_ROUNDS)
            self.paused_until = policy.stats.round_number + pause
        return wait
