"""A test of whether a server's samples follow the probabilities that transformers gives."""

from contextlib import contextmanager
from random import Random

from scipy.stats import kstest, norm

from tests.servers.reference import NEAR_TIE, logits_along

FALSE_ALARM = 1e-5


@contextmanager
def switched_on(up, switch):
    """One of probe/spectre_probe.py. With "pinned", noise follows from a request's `seed`."""
    (file := up.command.home / switch).touch()
    try:
        yield
    finally:
        file.unlink()


def samples(up, prompts, length, temperature=1, seed=0, **extra):
    with switched_on(up, "pinned"):
        extra |= {"ignore_eos": True}
        reply = up.complete(prompts, length, extra, temperature=temperature, seed=seed)
    return [choice.token_ids for choice in reply.choices]


def p_value(target, prompts, answers, drafted, temperature=1, top_k=None):
    """The smaller of two tests.

    The mass ranked above a token must be uniform. And the tokens that a source favours must come up
    no more often than they should: `drafted` marks them, given a prompt, an answer and its logits.
    """
    random, ranks, surplus, variance = Random(0), [], 0.0, 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = logits_along(target, prompt, answer) / temperature
        favoured = drafted(prompt, answer, logits)
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:] - NEAR_TIE] = float("-inf")
        for chances, token, marked in zip(logits.softmax(-1), answer, favoured, strict=True):
            own, expected = float(chances[token]), float(chances @ marked.float())
            assert own > 0
            ranks.append(float(chances @ (chances > own).float()) + own * random.random())
            surplus += float(marked[token]) - expected
            variance += expected * (1 - expected)
    return min(kstest(ranks, "uniform").pvalue, 2 * norm.sf(abs(surplus) / variance**0.5))


def overrated_by(source_logits, temperature=1):
    """Marks the tokens to which a model that drafts gives more probability than the target does."""

    def mark(prompt, answer, logits):
        own = source_logits(prompt, answer)[:, : logits.shape[1]] / temperature
        return own.log_softmax(-1) > logits.log_softmax(-1)

    return mark


def repeating(texts):
    """Marks the tokens that followed the last one in these texts, as lookup's drafts did."""

    def mark(prompt, answer, logits):
        followed = logits.new_zeros(logits.shape[1], logits.shape[1], dtype=bool)
        followed[
            [t for text in texts for t in text[:-1]], [t for text in texts for t in text[1:]]
        ] = True
        return followed[prompt[-1:] + answer[:-1]]

    return mark
