"""At start-up, on the user's own hardware: bursts must give what SGLang's ordinary pass gives."""

from random import Random
from typing import Any

import torch

from spectre_runtime.engine import batches
from spectre_runtime.engine.drafter.burst import Bursts
from spectre_runtime.engine.drafter.kv import DraftKv
from spectre_runtime.engine.fast_paths import MismatchError, tolerance
from spectre_runtime.protocol.model import Guess

_STEPS = 3
_LEAST_LOGPROB = -60.0  # a smaller probability may round to zero
_LONG_CONTEXT = 150  # attention splits this between several blocks


def check_bursts(runner: Any, kv: DraftKv, bursts: Bursts) -> None:
    """Every graph, with unequal sequences, padding, a token to catch up on and a page's edge."""
    page, random = runner.page_size, Random(0)
    longest = min(_LONG_CONTEXT, runner.model_config.context_len // 2, kv.kv_cap // 4)
    lengths = [-(-8 // page) * page - 1, 3, max(3, longest)][: kv.row_cap]
    prompts = [random.choices(range(runner.model_config.vocab_size // 2), k=n) for n in lengths]
    sequences = [sequence for _ in prompts if (sequence := kv.open())]
    try:
        if not all(kv.reserve(s, n + _STEPS) for s, n in zip(sequences, lengths, strict=True)):
            raise RuntimeError("the KV pool is too small to check them")
        kv.write_table()
        rows, cached = [sequence.row for sequence in sequences], [n - 2 for n in lengths]
        batches.extend(runner, rows, [0] * len(rows), [prompt[:-2] for prompt in prompts])
        for size in bursts.graphs.sizes:
            count = max(1, min(len(rows), size - 1))
            new = [prompt[-2:] for prompt in prompts[:count]]
            guesses, _ = bursts.run(rows[:count], cached[:count], new, _STEPS, least_size=size)
            _compare(runner, rows[:count], cached[:count], new, guesses)
    finally:
        for sequence in sequences:
            kv.close(sequence)
        kv.give_back(everything=True)


def _compare(
    runner: Any, rows: list[int], cached: list[int], new: list[list[int]], lines: list[list[Guess]]
) -> None:
    """The last step's choice rests on the tokens, positions and KV of all the steps before it."""
    fed = [n + [g.tokens[0] for g in line[:-1]] for n, line in zip(new, lines, strict=True)]
    expected = batches.extend(runner, rows, cached, fed).float().log_softmax(-1).cpu()
    for logprobs, line in zip(expected, lines, strict=True):
        ours = torch.tensor(line[-1].probabilities).log().clamp(min=_LEAST_LOGPROB)
        of_our_tokens = logprobs[list(line[-1].tokens)].clamp(min=_LEAST_LOGPROB)
        error = float((ours - of_our_tokens).abs().mean() / logprobs.std())
        if not error <= (allowed := tolerance(runner)):
            raise MismatchError("their graph disagrees with ordinary decoding", error, allowed)
