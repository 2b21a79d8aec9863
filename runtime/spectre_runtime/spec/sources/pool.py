"""The draft sources of a target, by id, and the choice among their drafts for each request."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from spectre_runtime.estimators.average import Average
from spectre_runtime.link.protocol.request import Request, common_prefix
from spectre_runtime.spec.planner.forecast import Conditions
from spectre_runtime.spec.planner.planner import SPECULATION_MARGIN
from spectre_runtime.spec.planner.policy import RoundPolicy
from spectre_runtime.spec.planner.selection import best_pass, rows_to_ask
from spectre_runtime.spec.round import DraftOrigin, Round
from spectre_runtime.spec.sources.base import NO_PROPOSAL, DraftSource, Proposal

_SAMPLED_REQUESTS = 8  # that stand for a batch when its round is planned
_FEW_REQUESTS = 4  # whose drafts are compared one by one while the device waits
_CATCH_UP_MARGIN = 0.005  # for each request, whose longer run the primary must take in afterwards
_EXPRESS_GAIN = 1.08  # which is lost in the round after another source's drafts are accepted


class Alternative(NamedTuple):
    row: int
    source: str
    tokens: list[int]
    is_likelier: bool  # than the primary's drafts are expected to be


class SourcePool:
    """Rounds are planned around the `primary` source, and the others are weighed against it."""

    def __init__(self, primary: DraftSource, policy: RoundPolicy) -> None:
        self.by_id = {primary.id: primary}
        self._primary = primary
        self._policy = policy
        self._sampled = 0
        self._gain = Average(1)
        self.host_overhead = Average(16)  # seconds for which a flexible round leaves a GPU idle

    def join(self, source: DraftSource) -> None:
        """It drafts for the requests that open from now on."""
        self.by_id = self.by_id | {source.id: source}

    def leave(self, source_id: str) -> None:
        self.by_id = {key: source for key, source in self.by_id.items() if key != source_id}

    def others(self, planned: Round) -> list[DraftSource]:
        return [s for s in self.by_id.values() if s is not self._primary and s.is_on(planned)]

    def prepare(self, planned: Round) -> None:
        """Make the round flexible if the drafts at hand should have a say in it."""
        if not (planned.speculating and self.others(planned)):
            return
        if self._primary.is_on(planned) and planned.plan.expected is None:
            return  # the user chose the kind and the width
        if self._policy.is_ragged:  # a CPU has no overlap to lose
            planned.is_flexible = planned.waits = True
            return
        gain, width = self._sampled_gain(planned)
        # One sample of a large batch is noisy, and acting on its best ones would lose.
        self._gain.add(gain, min(1.0, _SAMPLED_REQUESTS / len(planned.speculating)))
        catch_up = _CATCH_UP_MARGIN * len(planned.speculating) * self._primary.is_on(planned)
        if min(gain, self._gain.get(gain)) > SPECULATION_MARGIN + catch_up:
            planned.is_flexible = planned.waits = True
            planned.width = width

    def at_hand(self, planned: Round, requests: Iterable[Request], width: int) -> list[Proposal]:
        """For each request, the best proposal that needs no wait, the primary's aside."""
        sources, proposals = self.others(planned), []
        for request in requests:
            most = min(width - 1, request.max_drafts)
            proposals.append(_likeliest(source.propose(request, most) for source in sources))
        return proposals

    def ask(self, planned: Round) -> None:
        """Ask each source that takes time, in a flexible round only where that repays the wait."""
        for source in self.by_id.values():
            if source.is_instant or not source.is_on(planned):
                continue
            requests = planned.speculating
            if planned.is_flexible and source.wait_seconds(planned, requests):
                requests = self._worth_asking(planned, source)
            source.ask(planned, requests)

    def collect(self, planned: Round) -> None:
        for source in self.by_id.values():
            if not source.is_instant and source.is_on(planned):
                source.collect(planned)

    def alternatives(self, planned: Round, is_express: bool) -> list[Alternative]:
        """For a round that follows its plan: the other sources' drafts that may be of use.

        Call it while the primary is drafting, so that this takes none of the device's time.
        """
        sources, found, gain, total = self.others(planned), list[Alternative](), 0.0, 0.0
        for row, request in enumerate(planned.requests if sources else ()):
            most = min(planned.width - 1, request.max_drafts) if request else 0
            if not request or (planned.kind == "parallel" and len(request.drafts.tokens) >= most):
                continue
            if planned.kind == "parallel":
                own = sum(self._primary.propose(request, most).gains)
            else:
                own = sum(self._primary.expected_gains(planned, request))
            name, proposal = _named_likeliest(sources, request, most)
            better_by = sum(proposal.gains) - own
            total, gain = total + 1 + own, gain + max(0.0, better_by)
            if better_by > 0 or len(planned.requests) <= _FEW_REQUESTS:
                found.append(Alternative(row, name, proposal.tokens, better_by > 0))
        if is_express and total + gain < _EXPRESS_GAIN * total:
            few = len(planned.requests) <= _FEW_REQUESTS
            return [each._replace(is_likelier=False) for each in found if few]
        return found

    def substitute(self, planned: Round, alternatives: Iterable[Alternative]) -> None:
        """Take those that are likelier than the primary's drafts, or that continue them."""
        for row, name, tokens, is_likelier in alternatives:
            start = common_prefix(planned.drafts[row], tokens)
            if start < len(tokens) and (is_likelier or start == len(planned.drafts[row])):
                planned.drafts[row] = tokens
                planned.origins[row] = DraftOrigin(name, start)

    def choose(self, planned: Round) -> None:
        """Fill the round with each request's likeliest drafts, as many as are worth verifying."""
        widths, others = self._widths(planned), self.others(planned)
        rows = [row for row, request in enumerate(planned.requests) if request]
        chosen = [self._merged(request, others, widths[-1]) for request in planned.speculating]
        expected = planned.plan.expected
        if planned.asked_model and expected is None:
            counts = [len(proposal.tokens) for proposal, _ in chosen]
        else:
            wait = expected.wait if expected and planned.asked_model else 0.0
            gains = [proposal.gains for proposal, _ in chosen]
            counts = best_pass(self._conditions(planned), gains, widths, wait).counts
        for row, (proposal, origin), count in zip(rows, chosen, counts, strict=True):
            planned.drafts[row] = proposal.tokens[:count]
            if origin and origin.start < count:
                planned.origins[row] = origin

    def _sampled_gain(self, planned: Round) -> tuple[float, int]:
        """A flexible round's rate over the planned one's, and its best width.

        The last pass may still be running, so the drafts for that one stand for the next.
        """
        sample = self._next_sample(planned.speculating)
        scale = len(planned.speculating) / len(sample)
        whole, widths = self._conditions(planned), self._widths(planned)
        # This gives the whole batch's rates, divided by `scale`.
        conditions = replace(
            whole, batch=round(whole.batch / scale), verify=lambda n: whole.verify(n * scale)
        )
        held = [proposal.gains for proposal in self.at_hand(planned, sample, widths[-1])]
        # Twice where the primary drafts, as the round after a flexible one is not express either.
        idle = self.host_overhead.get(0.0) * (1 + (planned.kind == "serial"))
        options = [best_pass(conditions, held, widths, idle)]
        if self._primary.is_on(planned):
            expected = [self._primary.expected_gains(planned, request) for request in sample]
            wait = self._primary.wait_seconds(planned, planned.speculating)
            better = [max(pair, key=sum) for pair in zip(expected, held, strict=True)]
            options.append(best_pass(conditions, better, widths, wait + idle))
            as_planned = best_pass(conditions, better, [planned.width], wait).rate
        else:
            as_planned = best_pass(conditions, held, [1], 0.0).rate
        best = max(options, key=lambda option: option.rate)
        return best.rate / as_planned, self._policy.width_for(
            max(1 + max(best.counts), planned.width)
        )

    def _merged(
        self, request: Request, others: Sequence[DraftSource], width: int
    ) -> tuple[Proposal, DraftOrigin | None]:
        most = min(width - 1, request.max_drafts)
        own = self._primary.propose(request, most)
        if not others:
            return own, None
        name, other = _named_likeliest(others, request, most)
        agreed = common_prefix(own.tokens, other.tokens)
        own, other = _confirmed(own, other, agreed), _confirmed(other, own, agreed)
        if agreed < min(len(own.tokens), len(other.tokens)):
            own, other = _contradicted(own, other, agreed), _contradicted(other, own, agreed)
        if agreed < len(own.tokens):
            longer = self.by_id[name].extend(request, own, most)
            if sum(longer.gains) >= sum(other.gains):
                return longer, DraftOrigin(name, len(own.tokens))
        return other, DraftOrigin(name, agreed)

    def _worth_asking(self, planned: Round, source: DraftSource) -> list[Request]:
        requests, widths = planned.speculating, self._widths(planned)
        rows, _ = rows_to_ask(
            self._conditions(planned),
            [proposal.gains for proposal in self.at_hand(planned, requests, widths[-1])],
            [source.expected_gains(planned, request) for request in requests],
            widths,
            lambda rows: source.wait_seconds(planned, [requests[row] for row in rows]),
        )
        return [requests[row] for row in rows]

    def _conditions(self, planned: Round) -> Conditions:
        if planned.plan.expected:
            return self._policy.conditions
        return self._policy.pass_conditions(len(planned.requests), planned.context)

    def _widths(self, planned: Round) -> Sequence[int]:
        if planned.prepared_ahead:
            return [planned.width]
        widths, tuning = self._policy.widths, planned.tuning
        return widths if tuning.mode == "auto" else [w for w in widths if w <= tuning.gamma]

    def _next_sample(self, requests: Sequence[Request]) -> Sequence[Request]:
        if len(requests) <= _SAMPLED_REQUESTS:
            return requests
        self._sampled += _SAMPLED_REQUESTS
        return [requests[(self._sampled + n) % len(requests)] for n in range(_SAMPLED_REQUESTS)]


def _likeliest(proposals: Iterable[Proposal]) -> Proposal:
    return max(proposals, key=lambda proposal: sum(proposal.gains), default=NO_PROPOSAL)


def _named_likeliest(
    sources: Sequence[DraftSource], request: Request, most: int
) -> tuple[str, Proposal]:
    proposals = ((source.id, source.propose(request, most)) for source in sources)
    return max(proposals, key=lambda named: sum(named[1].gains))


def _confirmed(proposal: Proposal, other: Proposal, agreed: int) -> Proposal:
    """A draft on which two sources agree is as likely as the surer of them says."""
    if not agreed:
        return proposal
    shared = list(map(max, proposal.gains[:agreed], other.gains[:agreed]))
    lift = shared[-1] / max(proposal.gains[agreed - 1], 1e-9)
    return Proposal(proposal.tokens, shared + [gain * lift for gain in proposal.gains[agreed:]])


def _contradicted(proposal: Proposal, other: Proposal, position: int) -> Proposal:
    """At most one of two different drafts is right, so each makes the other less likely."""
    ours, theirs = (
        min(0.999, gains[position] / max(gains[position - 1] if position else 1.0, 1e-9))
        for gains in (proposal.gains, other.gains)
    )
    factor, gains = (1 - theirs) / (1 - ours * theirs), proposal.gains
    return Proposal(
        proposal.tokens, gains[:position] + [gain * factor for gain in gains[position:]]
    )
