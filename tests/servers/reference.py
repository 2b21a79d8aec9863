"""Hugging Face transformers as a second opinion, so that a fault shared with mode `off` shows."""

from functools import cache
from random import Random

NEAR_TIE = 0.001  # between the two best logits, with float32 activations


@cache
def _model(name):
    import torch
    from transformers import AutoModelForCausalLM

    # torch's fused attention has no soft cap.
    options = {"attn_implementation": "eager"} if "gemma2" in name else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).eval()


def logits_along(name, prompt, answer):
    """The reference's logits before each token of `answer`."""
    import torch

    with torch.no_grad():
        tokens = torch.tensor([prompt + answer[:-1]])
        return _model(str(name))(tokens, logits_to_keep=len(answer)).logits[0]


def _penalised(logits, answer, frequency_penalty=0, presence_penalty=0, repetition_penalty=1):
    """As in SGLang, penalties count the answer's tokens and not the prompt's."""
    import torch

    tokens = torch.nn.functional.one_hot(torch.tensor(answer), logits.shape[1])
    counts = tokens.cumsum(0) - tokens
    logits = logits - frequency_penalty * counts - presence_penalty * (counts > 0)
    scale = torch.where(counts > 0, repetition_penalty, 1)
    return torch.where(logits < 0, logits * scale, logits / scale)


def assert_greedy(name, prompt, answer, **penalties):
    """Every token is the reference's best, or within a near tie of it."""
    logits = logits_along(name, prompt, answer)
    if penalties:
        logits = _penalised(logits, answer, **penalties)
    shortfall = logits.max(1).values - logits[range(len(answer)), answer]
    assert float(shortfall.max()) <= NEAR_TIE, shortfall


def greedy(name, prompt, count, **penalties):
    """The reference's own answer. It takes a pass a token, so it suits the smallest models."""
    answer = []
    for _ in range(count):
        answer.append(0)  # any token, since its own logits do not depend on it
        logits = _penalised(logits_along(name, prompt, answer), answer, **penalties)
        answer[-1] = int(logits[-1].argmax())
    return answer


def random_prompts(count, length=12, seed=0, below=49000):
    random = Random(seed)
    return [[random.randrange(100, below) for _ in range(length + n % 7)] for n in range(count)]
