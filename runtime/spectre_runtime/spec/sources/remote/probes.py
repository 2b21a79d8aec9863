"""In plain rounds the drafter is asked for guesses now and then, to notice when it would pay."""

from collections.abc import Callable, Sequence
from math import ceil

from spectre_runtime.link.protocol.messages import Order, Stage
from spectre_runtime.link.protocol.request import Request
from spectre_runtime.spec.planner.planner import PROBE_BUDGET, RoundPlan
from spectre_runtime.spec.planner.policy import RoundPolicy
from spectre_runtime.spec.sources.remote.pool import DrafterPool
from spectre_runtime.spec.stats import RoundStats
from spectre_runtime.tuning import Tuning

_LONGEST_PAUSE_ROUNDS = 1024


class Probes:
    def __init__(self, drafters: DrafterPool, policy: RoundPolicy, stats: RoundStats) -> None:
        self._drafters = drafters
        self._policy = policy
        self._stats = stats

    def is_due(self, plan: RoundPlan) -> bool:
        number = self._stats.round_number
        return (
            number >= self._policy.probes_paused_until
            and plan.probe_every > 0
            and not number % plan.probe_every
        )

    def send(
        self,
        requests: Sequence[Request],
        tuning: Tuning,
        plan: RoundPlan,
        settle: Callable[[], None],
    ) -> float:
        """Ask for two guesses: a plain round scores the first, and the second times a step.

        A drafter with a device of its own works beside the pass in flight, whose token it guesses.
        Only one on the target's device is waited for. Returns the seconds waited.
        """
        drafters, policy = self._drafters, self._policy
        if drafters.any_shares_device:
            if not drafters.may_wait(1):
                return 0.0
            settle()
        probed = policy.to_probe(requests, tuning)
        groups = drafters.assign(probed, tuning, policy.drafter_is_critical(plan))
        for end, group in groups.items():
            if not end.busy:
                shared = drafters.shares_device(end)
                order = Order(wait=shared, takes_turns=shared)
                wanted = [(request, 2) for request in group]
                end.sync(wanted, order, drafters.link.now(), drafters.budget.available)
        drafters.flush()
        wait = drafters.wait(filter(drafters.shares_device, groups), Stage.READY)
        # On a GPU most of a probe is the fixed cost of a prefill, which the plan leaves out.
        if plan.expected and not policy.conditions.pass_sizes:
            pause = ceil(wait / (PROBE_BUDGET * plan.expected.verify))
            pause = min(pause, _LONGEST_PAUSE_ROUNDS)
            policy.probes_paused_until = self._stats.round_number + pause
        return wait
