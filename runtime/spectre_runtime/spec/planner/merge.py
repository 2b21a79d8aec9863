"""One chain of drafts for a request, from the proposals of several sources."""

from collections.abc import Sequence

from spectre_runtime.request import Request, common_prefix
from spectre_runtime.spec.sources.base import ON_DEVICE, DraftSource, Proposal


def merge(
    sources: Sequence[DraftSource], request: Request, most: int
) -> tuple[Proposal, list[str]]:
    """The likeliest chain, and each draft's source. Where two agree, the first has the credit."""
    best = sources[0].propose(request, most)
    origins = [sources[0].name] * len(best.tokens)
    for source in sources[1:]:
        other = source.propose(request, most)
        if ON_DEVICE in best.tokens:
            best, kept = _unseen_or(best, other)
        else:
            agreed = common_prefix(best.tokens, other.tokens)
            own, other = _confirmed(best, other, agreed), _confirmed(other, best, agreed)
            if agreed < min(len(own.tokens), len(other.tokens)):
                own, other = _contradicted(own, other, agreed), _contradicted(other, own, agreed)
            best, kept = other, agreed
            if agreed < len(own.tokens):
                longer = source.extend(request, own, most)
                if sum(longer.gains) >= sum(other.gains):
                    best, kept = longer, len(own.tokens)
        origins = origins[:kept] + [source.name] * (len(best.tokens) - kept)
    return best, origins


def _unseen_or(unseen: Proposal, other: Proposal) -> tuple[Proposal, int]:
    """The likelier chain, and how many drafts of the first it keeps.

    The host cannot compare the two. So the other's tail follows the unseen drafts in any case, and
    counts only when both chains are right up to there.
    """
    depth, tail = len(unseen.tokens), list[float]()
    if len(other.tokens) > depth:
        both = min(1.0, unseen.gains[-1] / max(other.gains[depth - 1], 1e-9))
        tail = [gain * both for gain in other.gains[depth:]]
    if sum(other.gains) > sum(unseen.gains) + sum(tail):
        return other, 0
    return Proposal(unseen.tokens + other.tokens[depth:], unseen.gains + tail), depth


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
