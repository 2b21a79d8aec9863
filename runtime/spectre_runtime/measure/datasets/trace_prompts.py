"""Text for a trace's requests, which come with lengths alone.

Drafts are accepted on real text and not on random tokens, so each prompt is background from a
dataset followed by one of its questions.
"""

import random
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from spectre_runtime.measure.datasets.padding import prompt_length
from spectre_runtime.measure.datasets.rows import Prompt, user_prompt
from spectre_runtime.measure.datasets.trace import TraceRequest
from spectre_runtime.measure.endpoint import Endpoint

MAX_QUESTIONS = 256
MAX_QUESTION_CHARS = 4000
MAX_BACKGROUND_WORDS = 50_000
CONTEXT_MARGIN = 64  # for a round of drafts, and for the few tokens by which a prompt may be off

# A block opens with a random choice of these, so that no two share more than a token or two.
_COMMON_WORDS = "the of and to in is it for on as at by we an be or if so up no do my he go"
_OPENING_WORDS = [f" {word}" for word in _COMMON_WORDS.split()]
_OPENING_LENGTH = 8
_WORD = re.compile(r"\S{1,16}")  # Chinese and Japanese have no spaces to split at

TokenCounter = Callable[[list[str]], list[int]]


class TraceText:
    """Prompts of a given length. Words are counted once, so a prompt needs no call to a server."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        count: TokenCounter,
        template_tokens: int,
        block_tokens: int,
    ) -> None:
        texts = [text for prompt in prompts[:MAX_QUESTIONS] if (text := _question(prompt))]
        self._questions = [f"\n\n{text}" for text in texts or [_COMMON_WORDS]]
        self._question_tokens = count(self._questions)
        self._words = [f" {w}" for w in _WORD.findall("".join(self._questions))][
            :MAX_BACKGROUND_WORDS
        ]
        distinct = list(dict.fromkeys(self._words + _OPENING_WORDS))
        self._word_tokens = dict(zip(distinct, count(distinct), strict=True))
        self._ends = [0, *accumulate(max(1, self._word_tokens[word]) for word in self._words)]
        self._template_tokens, self._block_tokens = template_tokens, block_tokens

    @classmethod
    def for_target(
        cls, target: Endpoint, prompts: Sequence[Prompt], block_tokens: int
    ) -> "TraceText":
        def count(texts: list[str]) -> list[int]:
            # After a word, because some tokenizers add a token at the start of a text.
            request = {"prompt": [f"a{text}" for text in ("", *texts)]}
            base, *lengths = map(len, target.call("/tokenize", request)["tokens"])
            return [length - base for length in lengths]

        return cls(prompts, count, prompt_length(target, user_prompt("a")) - 1, block_tokens)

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


def fitted(request: TraceRequest, context: int, max_tokens: int) -> TraceRequest:
    """Cut to the target's context. The answer keeps up to half of it."""
    room = max(2, context - CONTEXT_MARGIN)
    output = min(request.output_tokens, max_tokens, max(room // 2, room - request.input_tokens))
    return request._replace(
        input_tokens=min(request.input_tokens, room - output), output_tokens=output
    )


def _question(prompt: Prompt) -> str:
    content = next(message for message in reversed(prompt) if message["role"] == "user")["content"]
    text = content.strip()[-MAX_QUESTION_CHARS:] if isinstance(content, str) else ""
    return text.encode(errors="replace").decode()
