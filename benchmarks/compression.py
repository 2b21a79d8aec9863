"""What compression costs a real drafter in acceptance, and the target's host in time.

Run from the checkout: python -m benchmarks.compression [--dataset FILE] [--target M] [--draft M]

The target answers each prompt once, greedily. The drafter is then given that answer after each
form of the prompt, and a draft counts as accepted where its best token is the answer's next one.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from spectre_runtime.link.protocol.compression import hidden_span, without
from spectre_runtime.link.protocol.passages import Passages
from spectre_runtime.measure.dataset import read_dataset
from spectre_runtime.request import common_prefix
from spectre_runtime.tuning import Tuning

FOLLOW_EVERY = 8  # tokens: three rounds
RENEWAL_LAG = 5  # tokens, until the drafter has prefilled new passages: two rounds


class Fp8Cache(DynamicCache):
    """Rounds as SGLang's `--kv-cache-dtype fp8_e4m3` does for a checkpoint without scales."""

    def update(self, keys, values, *args, **kwargs):
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return super().update(*rounded, *args, **kwargs)


class Reader:
    """A model that keeps its last text's KV, since several questions share a document."""

    def __init__(self, model: torch.nn.Module, cache: type[DynamicCache] = DynamicCache) -> None:
        self._model, self._new_cache = model, cache
        self._cache, self._tokens = cache(), list[int]()
        self._head = model.lm_head.weight.float()  # in 16 bits, logits would often tie

    @torch.inference_mode()
    def best_tokens(self, tokens: list[int], count: int) -> list[int]:
        """After each of the last `count` tokens."""
        shared = common_prefix(self._tokens, tokens[:-count])
        if not shared:
            self._cache = self._new_cache()
        elif shared < len(self._tokens):
            self._cache.crop(shared - len(self._tokens))
        self._tokens = tokens
        new = torch.tensor([tokens[shared:]], device=self._model.device)
        states = self._model.model(new, past_key_values=self._cache).last_hidden_state
        return (states[0, -count:].float() @ self._head.T).argmax(-1).tolist()

    def answer(self, prompt: list[int], most: int, stop: int) -> list[int]:
        answer: list[int] = []
        while len(answer) < most and stop not in answer:
            answer += self.best_tokens(prompt + answer, 1)
        return answer

    def accepted(self, prompt: list[int], answer: list[int]) -> int:
        """The answer's first token comes from the target's prefill, so it is never drafted."""
        guesses = self.best_tokens(prompt + answer[:-1], len(answer) - 1)
        return sum(guess == token for guess, token in zip(guesses, answer[1:], strict=True))


def middle_of(prompt: list[int], ratio: float) -> range:
    return hidden_span(Tuning(compression_ratio=ratio), *[len(prompt)] * 3, wanted=True)


def with_passages(
    drafter: Reader, prompt: list[int], answer: list[int], ratio: float, follows: bool
) -> tuple[int, int]:
    """The drafts accepted, and how often the passages changed."""
    tokens = list(prompt)
    passages = Passages(tokens, middle_of(prompt, ratio))
    forms = {0: without(prompt, passages.hidden_spans)}  # by the place in the answer
    for place, token in enumerate(answer[: -1 - RENEWAL_LAG] if follows else (), 1):
        tokens.append(token)
        if passages.unfollowed >= FOLLOW_EVERY and passages.follow():
            forms[place + RENEWAL_LAG - 1] = without(prompt, passages.hidden_spans)
    pieces = pairwise([*forms, len(answer)])
    counts = (drafter.accepted(forms[a] + answer[:a], answer[a : b + 1]) for a, b in pieces)
    return sum(counts), len(forms) - 1


def grouped_attention(module, query, keys, values, mask, scaling=None, **options):
    """On a CPU, one token attends seven times as fast if heads that share KV go in as rows."""
    if query.shape[2] > 1 or mask is not None:
        return sdpa_attention_forward(module, query, keys, values, mask, scaling=scaling, **options)
    rows = query.reshape(1, keys.shape[1], -1, query.shape[3])
    output = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, scale=scaling)
    return output.reshape(1, 1, -1, query.shape[3]), None


def load(name: str) -> torch.nn.Module:
    AttentionInterface.register("sdpa", grouped_attention)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)


def host_times(prompt: list[int]) -> Iterator[str]:
    for length in (8192, 131_072):
        tokens, seconds = (prompt * (length // len(prompt) + 1))[:length], [0.0] * 3
        for _ in range(64):
            marks = [time.perf_counter()]
            passages = Passages(tokens, middle_of(tokens, Tuning().compression_ratio))
            for _ in range(2):
                marks.append(time.perf_counter())
                passages.follow()
            spans = pairwise([*marks, time.perf_counter()])
            seconds = [total + b - a for total, (a, b) in zip(seconds, spans, strict=True)]
        choose, index, follow = (f"{total / 64 * 1e3:.2f} ms" for total in seconds)
        yield f"{length:,} tokens: {choose} to choose, {index} to index, {follow} to follow"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("long"))
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ratio", type=float, default=Tuning().compression_ratio)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.target)
    target, small = Reader(load(options.target)), load(options.draft)
    whole, short, fp8 = Reader(small), Reader(small), Reader(small, Fp8Cache)
    accepted, drafted = Counter[str](), 0
    for messages in read_dataset(options.dataset).prompts:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = target.answer(prompt, options.max_tokens, tokenizer.eos_token_id)
        if len(answer) < 2:
            continue
        drafted += len(answer) - 1
        accepted["the whole prompt"] += whole.accepted(prompt, answer)
        for way, drafter, follows in (
            ("passages", short, True),
            ("passages, in FP8 KV", fp8, True),
            ("the question's passages alone", short, False),
        ):
            accepted[way] += with_passages(drafter, prompt, answer, options.ratio, follows)[0]
        ends = without(prompt, [middle_of(prompt, options.ratio)])
        accepted["ends"] += short.accepted(ends, answer)
    print(f"| The drafter sees | Accepted, of {drafted:,} | Kept |\n|---|---|---|")
    for way, count in accepted.items():
        print(f"| {way} | {count / drafted:.1%} | {count / accepted['the whole prompt']:.1%} |")
    print("", *host_times(prompt), sep="\n")


if __name__ == "__main__":
    main()
