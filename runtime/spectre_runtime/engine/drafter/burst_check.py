"""Checks at start-up that bursts give what SGLang's ordinary pass gives on this hardware."""

from contextlib import nullcontext
from random import Random

import torch
from sglang.srt.model_executor.model_runner import ModelRunner

from spectre_runtime.engine.drafter.burst import BurstRunner, ExpressBurst
from spectre_runtime.engine.drafter.kv import DraftKvCache
from spectre_runtime.engine.startup.fast_paths import mismatch
from spectre_runtime.link.protocol.model import Guess

_STEPS = 3
_MIN_LOGPROB = -60.0  # a smaller probability may round to zero
_LONG_CONTEXT = 150  # attention splits this between several blocks


def check_bursts(runner: ModelRunner, kv: DraftKvCache, bursts: BurstRunner) -> None:
    """Every graph, with unequal sequences, padding, a token to catch up on and a page's edge."""
    page, random, ids = runner.page_size, Random(0), range(runner.model_config.vocab_size // 2)
    longest = min(_LONG_CONTEXT, runner.model_config.context_len // 2, kv.kv_cap // 4)
    cached_lens = [-(-8 // page) * page - 3, 1, max(1, longest)]
    sequences = [sequence for _ in cached_lens if (sequence := kv.open())]
    del cached_lens[len(sequences) :]
    try:
        for sequence, length in zip(sequences, cached_lens, strict=True):
            sequence.length = length
            if not kv.reserve(sequence, length + 1 + _STEPS):
                raise RuntimeError("the KV pool is too small to check them")
        kv.write_table()
        rows = [sequence.row for sequence in sequences]
        kv.extend(rows, [0] * len(rows), [random.choices(ids, k=n) for n in cached_lens])
        for size in bursts.graphs.sizes:
            count = max(1, min(len(rows), size - 1))
            # New each time, or the KV that the last comparison left would hide a missing write.
            new = [random.choices(ids, k=2) for _ in range(count)]
            guesses, _ = bursts.run(
                rows[:count], cached_lens[:count], new, _STEPS, min_batch_size=size
            )
            _compare(runner, kv, rows[:count], cached_lens[:count], new, guesses)
        if count := min(2, len(rows), bursts.max_rows // 2):
            # An express burst, after one request's last draft was accepted and another's was not.
            new = [random.choices(ids, k=2 - number) for number in range(count)]
            unfed, cached_lens = [tokens[0] for tokens in new], cached_lens[:count]
            burst = ExpressBurst(
                bursts,
                nullcontext,
                lambda: None,
                len(ids),
                sequences[:count],
                cached_lens,
                unfed,
                _STEPS,
            )
            burst.run(list(map(len, new)), [tokens[-1] for tokens in new], _STEPS, None)
            _compare(runner, kv, rows[:count], cached_lens, new, burst.guesses())
    finally:
        for sequence in sequences:
            kv.close(sequence)
        kv.give_back(everything=True)


def _compare(
    runner: ModelRunner,
    kv: DraftKvCache,
    rows: list[int],
    cached_lens: list[int],
    new: list[list[int]],
    guesses: list[list[Guess]],
) -> None:
    """The last step's choice rests on the tokens, positions and KV of all the steps before it."""
    fed = [n + [g.tokens[0] for g in own[:-1]] for n, own in zip(new, guesses, strict=True)]
    expected = kv.extend(rows, cached_lens, fed).float().log_softmax(-1).cpu()
    for logprobs, (*_, last) in zip(expected, guesses, strict=True):
        ours = torch.tensor(last.probabilities).log().clamp(min=_MIN_LOGPROB)
        of_our_tokens = logprobs[list(last.tokens)].clamp(min=_MIN_LOGPROB)
        error = float((ours - of_our_tokens).abs().mean() / logprobs.std())
        if figures := mismatch(runner, error):
            raise RuntimeError(f"their graph disagrees with ordinary decoding {figures}")
