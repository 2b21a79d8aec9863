"""A made-up pair of models. The next token depends on the last few, and so does every error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.link.protocol.messages import MAX_CHAIN
from spectre_runtime.link.protocol.model import Feed, Guess

VOCABULARY = 50_000
# When the drafter errs, how often the target's token is its second, third or fourth choice.
_RUNNER_UP_SHARES = (0.45, 0.17, 0.08)


def _dice(context: Sequence[int], salt: int) -> float:
    # Unlike that of text, the hash of whole numbers is the same in every process.
    return hash((salt, *context[-3:], salt)) % 1_000_003 / 1_000_003


def next_token(context: Sequence[int]) -> int:
    return int(_dice(context, 1) * VOCABULARY)


def made_up_prompt(length: int, random: Random) -> list[int]:
    """A long one begins with its length, by which the drafter can tell that it was compressed."""
    end = [random.randrange(VOCABULARY) for _ in range(min(length, 8))]
    if length <= SHORT_PROMPT:
        return [0] * (length - len(end)) + end
    # Answers then match it by chance, so that passages change about as often as in real text.
    body = random.choices(range(VOCABULARY), k=length - 2 - len(end))
    return [min(length, VOCABULARY - 1), 0, *body, *end]


def plain_answer(prompt: list[int], length: int) -> list[int]:
    tokens = prompt[-3:]
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[-length:]


def guess(context: Sequence[int], agreement: float) -> Guess:
    """Right as often as it says, and `agreement` of the time overall."""
    confidence = 1 - _dice(context, 2) ** (agreement / (1 - agreement)) if agreement else 0.0
    chances = [confidence, *((1 - confidence) * share for share in _RUNNER_UP_SHARES)]
    truth = next_token(context)
    tokens = [(truth + rank + 1) % VOCABULARY for rank in range(len(chances))]
    roll = _dice(context, 3) if agreement else 1.0
    for rank, chance in enumerate(chances):
        roll -= chance
        if roll < 0:
            tokens[rank] = truth
            break
    return Guess(tokens, chances if agreement else [0.5, 0.2, 0.1, 0.05])


class Language:
    """What the two models say. A subclass may replay real text."""

    def next_token(self, tokens: Sequence[int]) -> int:
        return next_token(tokens)

    def guess(self, tokens: Sequence[int], agreement: float) -> Guess:
        return guess(tokens, agreement)


MADE_UP = Language()


@dataclass(frozen=True)
class MadeUpHead:
    """It is right where the drafter is, less a share of errors of its own."""

    step: Callable[[int], float]  # seconds, by tokens
    agreement: float = 0.85  # of the made-up drafter; a recorded one has its own
    errors: float = 0.0
    max_depth: int = 5

    def guess(self, language: Language, context: Sequence[int]) -> int:
        errs = _dice(context, 4) < self.errors
        return -1 if errs else language.guess(context, self.agreement).tokens[0]


@dataclass(eq=False)
class Memory:
    tokens: list[int] = field(default_factory=list)
    length: int = 0  # as with KV, what lies beyond stays until it is written over


class MadeUpDrafter:
    """Guesses from what it was fed, so a mistake in rollback shows as lost agreement."""

    vocabulary = VOCABULARY
    most_sequences = 256
    prefill_chunk = 2048
    max_guesses = MAX_CHAIN
    kv_read = 0.0  # as it states it to its targets
    kept = 1.0  # of its agreement, on a compressed prompt

    def __init__(
        self,
        agreement: float,
        seconds: Callable[[int, int], float],
        longest_burst: int = 1,
        kv_cap: int = 1 << 24,
        language: Language = MADE_UP,
    ) -> None:
        """`seconds` prices a pass by its tokens and the mean context."""
        self.agreement = agreement
        self.seconds = seconds
        self.longest_burst = longest_burst
        self.kv_cap = kv_cap
        self.language = language
        self.sequences: set[Memory] = set()
        self.busy = 0.0

    def open(self, sampling: object = None) -> Memory:
        return self.fork(Memory(), 0)

    def fork(self, parent: Memory, length: int) -> Memory:
        length = min(length, parent.length)
        memory = Memory(parent.tokens[:length], length)
        self.sequences.add(memory)
        return memory

    def promote(self, branch: Memory, parent: Memory) -> None:
        self.close(parent)

    def truncate(self, cache: Memory, length: int) -> None:
        cache.length = min(cache.length, length)

    def close(self, cache: Memory) -> None:
        self.sequences.remove(cache)

    def reserve(self, cache: Memory, length: int) -> bool:
        return length <= self.kv_cap

    def run(self, feeds: Sequence[Feed], steps: int) -> tuple[list[list[Guess]], float]:
        guesses = []
        for memory, tokens in feeds:
            memory.tokens[memory.length :] = tokens
            is_compressed = len(memory.tokens) < memory.tokens[0] and memory.tokens[1:2] == [0]
            agreement = self.agreement * (self.kept if is_compressed else 1)
            guesses.append([self.language.guess(memory.tokens, agreement)])
            for _ in range(steps - 1):
                memory.tokens.append(guesses[-1][-1].tokens[0])
                guesses[-1].append(self.language.guess(memory.tokens, agreement))
            memory.length = len(memory.tokens)
        context = sum(feed.cache.length for feed in feeds) // len(feeds)
        seconds = self.seconds(sum(len(feed.tokens) for feed in feeds), context)
        seconds += (steps - 1) * self.seconds(len(feeds), context)
        self.busy += seconds
        return guesses, seconds

    def prepare_burst(
        self, caches: Sequence[Memory], committed: Sequence[int], unfed: Sequence[int], steps: int
    ) -> "MadeUpBurst":
        return MadeUpBurst(self, caches, committed, unfed)


@dataclass
class MadeUpBurst:
    model: MadeUpDrafter
    caches: Sequence[Memory]
    committed: Sequence[int]
    unfed: Sequence[int]

    def run(
        self,
        gained: Sequence[int],
        last_tokens: Sequence[int],
        steps: int,
        further: Callable[[list[list[float]]], int] | None,
    ) -> tuple[list[list[int]], float]:
        feeds = []
        for cache, base, unfed, count, last in zip(
            self.caches, self.committed, self.unfed, gained, last_tokens, strict=True
        ):
            self.model.truncate(cache, base + count - 1)
            feeds.append(Feed(cache, [unfed] * (base + count - 1 - cache.length) + [last]))
        lines, seconds = self.model.run(feeds, steps)
        while further and (steps := further([[g.probabilities[0] for g in x] for x in lines])):
            feeds = [Feed(c, [x[-1].tokens[0]]) for c, x in zip(self.caches, lines, strict=True)]
            more, took = self.model.run(feeds, steps)
            lines, seconds = [a + b for a, b in zip(lines, more, strict=True)], seconds + took
        self._lines = lines
        return [[guess.tokens[0] for guess in line] for line in lines], seconds

    def guesses(self) -> list[list[Guess]]:
        return self._lines
