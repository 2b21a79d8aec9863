"""A trace as requests for one target. It gives only lengths, so the text is written here.

Drafts are accepted on real text and not on random tokens, so each prompt is background from a
dataset followed by one of its questions.
"""

import random
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from spectre_runtime.measure.datasets.rows import Prompt, user_prompt
from spectre_runtime.measure.datasets.trace import Trace, TraceRequest
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import RequestPlan

MAX_QUESTIONS = 256
MAX_QUESTION_CHARS = 4000
MAX_BACKGROUND_WORDS = 50_000
CONTEXT_MARGIN = 64  # for a round of drafts, and for the few tokens by which a prompt may be off

# A block opens with a random choice of these, so that no two share more than a token or two.
_COMMON_WORDS = "the of and to in is it for on as at by we an be or if so up no do my he go"
_OPENING_WORDS = [f" {word}" for word in _COMMON_WORDS.split()]
_OPENING_LENGTH = 8
_WORD = re.compile(r"\S{1,16}")  # Chinese and Japanese have no spaces to split at


class Replay:
    def __init__(
        self, trace: Trace, text: Sequence[Prompt], target: Endpoint, context: int, max_tokens: int
    ) -> None:
        def count(texts: list[str]) -> list[int]:
            # After a word, because some tokenizers add a token at the start of a text.
            base, *lengths = map(len, target.tokenize(prompt=[f"a{t}" for t in ("", *texts)]))
            return [length - base for length in lengths]

        asked = [r._replace(output_tokens=min(r.output_tokens, max_tokens)) for r in trace.requests]
        self._requests = [fitted(request, context) for request in asked]
        self.shortened = sum(a != b for a, b in zip(asked, self._requests, strict=True))
        template_tokens = len(target.tokenize(messages=user_prompt("a"))) - 1
        self._text = TraceText(text, count, template_tokens, trace.block_tokens())

    def requests(self, numbers: range, speed: float) -> tuple[Sequence[Prompt], list[RequestPlan]]:
        """For one run, whose requests share cached prefixes with each other alone."""
        requests, salt = self._requests[numbers.start : numbers.stop], secrets.token_hex(8)
        plans = [
            RequestPlan(
                category=request.category,
                arrival_s=(request.arrival_s - requests[0].arrival_s) / speed,
                output_tokens=request.output_tokens,
                cache_salt=salt if request.blocks else None,
            )
            for request in requests
        ]
        return _LazyPrompts(numbers, lambda n: self._text.prompt(n, self._requests[n])), plans


def fitted(request: TraceRequest, context: int) -> TraceRequest:
    """Cut to the target's context. The answer keeps up to half of it."""
    room = max(2, context - CONTEXT_MARGIN)
    output = min(request.output_tokens, max(room // 2, room - request.input_tokens))
    prompt = min(request.input_tokens, room - output)
    return request._replace(input_tokens=prompt, output_tokens=output)


class _LazyPrompts(Sequence[Prompt]):
    """Each is written when it is needed: an hour of Mooncake's trace is a gigabyte of text."""

    def __init__(self, numbers: range, write: Callable[[int], Prompt]) -> None:
        self._numbers, self._write = numbers, write

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        return self._write(self._numbers[index])


class TraceText:
    """Prompts of a given length. Words are counted once, so a prompt needs no call to a server."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        count: Callable[[list[str]], list[int]],
        template_tokens: int,
        block_tokens: int,
    ) -> None:
        texts = [text for prompt in prompts[:MAX_QUESTIONS] if (text := _question(prompt))]
        self._questions = [f"\n\n{text}" for text in texts or [_COMMON_WORDS]]
        self._question_tokens = count(self._questions)
        words = _WORD.findall("".join(self._questions))[:MAX_BACKGROUND_WORDS]
        self._words = [f" {word}" for word in words]
        distinct = list(dict.fromkeys(self._words + _OPENING_WORDS))
        self._word_tokens = dict(zip(distinct, count(distinct), strict=True))
        self._ends = [0, *accumulate(max(1, self._word_tokens[word]) for word in self._words)]
        self._template_tokens, self._block_tokens = template_tokens, block_tokens

    def prompt(self, number: int, request: TraceRequest) -> Prompt:
        room = max(1, request.input_tokens - self._template_tokens)
        # Requests with the same blocks are the same prompt, question included.
        choice = (request.blocks[-1] if request.blocks else number) % len(self._questions)
        question, question_tokens = self._questions[choice], self._question_tokens[choice]
        if question_tokens > room:
            question, question_tokens = self._last_words(question, room)
        room -= question_tokens
        parts = []
        for index, block in enumerate(request.blocks):
            # The chat template takes the first tokens of the first block.
            size = self._block_tokens - (0 if index else self._template_tokens)
            size = min(room, max(size, self._block_tokens // 2, 1))
            parts.append(self._background(f"block {block}", size))
            room -= size
        parts += [self._background(f"request {number}", room), question]
        return user_prompt("".join(parts).lstrip())

    def _background(self, seed: str, tokens: int) -> str:
        """Text of this many tokens. With one seed, a longer text continues a shorter one."""
        generator = random.Random(seed)
        words = generator.choices(_OPENING_WORDS, k=_OPENING_LENGTH)[:tokens]
        tokens -= len(words)
        start = generator.randrange(len(self._words))
        while tokens > 0:
            end = bisect_right(self._ends, self._ends[start] + tokens) - 1
            words += self._words[start:end]
            tokens -= self._ends[end] - self._ends[start]
            if end < len(self._words):  # the next word is too long
                words += _OPENING_WORDS[:1] * tokens
                break
            start = 0
        return "".join(words)

    def _last_words(self, question: str, room: int) -> tuple[str, int]:
        words, tokens = [], 0
        for word in reversed(_WORD.findall(question)):
            cost = self._word_tokens.get(f" {word}", room + 1)
            if tokens + cost > room:
                break
            words.append(f" {word}")
            tokens += cost
        return "".join(reversed(words)), tokens


def _question(prompt: Prompt) -> str:
    content = next(message for message in reversed(prompt) if message["role"] == "user")["content"]
    text = content.strip()[-MAX_QUESTION_CHARS:] if isinstance(content, str) else ""
    return text.encode(errors="replace").decode()
