"""A request as the drafter's end sees it: one main sequence of drafts, and branches off it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spectre_runtime.estimators.acceptance import confidence_level
from spectre_runtime.link.protocol.messages import MAX_CHAIN, Chain
from spectre_runtime.link.protocol.model import Cache, DraftModel, Feed, Guess
from spectre_runtime.request import common_prefix


@dataclass(eq=False, slots=True)
class DraftSequence:
    """A sequence in the model: the committed tokens, then `guesses`."""

    committed: list[int]  # shared by a request's sequences
    guesses: list[Guess]
    cache: Cache
    goal: int = 0  # guesses wanted

    @property
    def drafts(self) -> list[int]:
        return [guess.tokens[0] for guess in self.guesses]

    @property
    def backlog(self) -> int:
        """Tokens to feed before the next guess comes out. At least one."""
        return len(self.committed) + len(self.guesses) - self.cache.length

    def unfed(self, most: int) -> list[int]:
        start = self.cache.length
        if start >= len(self.committed):
            return self.drafts[start - len(self.committed) :][:most]
        return (self.committed[start : start + most] + self.drafts)[:most]

    def chain(self, vocabulary: int) -> Chain:
        """The drafts, up to the first that the target's table does not hold."""
        drafts = self.drafts
        if drafts and max(drafts) >= vocabulary:
            drafts = drafts[: next(i for i, token in enumerate(drafts) if token >= vocabulary)]
        levels = [confidence_level(guess.probabilities[0]) for guess in self.guesses]
        return Chain(drafts, levels[: len(drafts)])


class Stream:
    def __init__(self, model: DraftModel, cache: Cache, tokens: list[int]) -> None:
        self._model = model
        self.main = DraftSequence(tokens, [], cache)
        self.branches: list[DraftSequence] = []
        self.verify = 0
        self.in_background = False  # its prompt is too long to keep a target waiting
        # Other passages are prefilled in a successor, while the main sequence drafts on.
        self._new_start: list[int] = []
        self._successor: tuple[Cache, list[int]] | None = None  # with its first tokens

    @property
    def awaits_renewal(self) -> bool:
        return bool(self._new_start or self._successor) and not self.in_background

    def renew(self, start: list[int]) -> None:
        # A recurrent model could not roll back the drafts that a successor takes in at once.
        if len(start) < len(self.main.committed) and self._model.max_guesses == MAX_CHAIN:
            self._new_start = start

    def renewal_feed(self, most: int) -> Feed | None:
        """The successor's next tokens: about `most`. Without room for it, the old passages stay."""
        main = self.main
        if self._successor is None:
            cache, start, self._new_start = self._model.fork(main.cache, 0), self._new_start, []
            if cache is None:
                return None
            self._successor = cache, start
        cache, start = self._successor
        text = (start + main.committed[len(start) :] + main.drafts)[: main.cache.length]
        is_last = cache.length + most >= len(main.committed) - 1  # drafts may not outlast a round
        tokens = text[cache.length : None if is_last else cache.length + most]
        if not self._model.reserve(cache, cache.length + len(tokens)):
            self._drop_successor()
            return None
        return Feed(cache, tokens)

    def finish_renewal(self) -> bool:
        """Once the successor holds as much as the main sequence, it takes over."""
        main = self.main
        if self._successor is None or self._successor[0].length < main.cache.length:
            return False
        (cache, start), self._successor = self._successor, None
        self.drop_branches()
        self._model.promote(cache, main.cache)
        main.cache, main.committed[: len(start)] = cache, start
        return True

    def commit(self, tokens: list[int]) -> tuple[bool, bool]:
        """Roll back to the first divergence. Returns whether there was one, and a branch for it."""
        main = self.main
        matched = common_prefix(main.drafts, tokens)
        rolled_back = matched < min(len(tokens), len(main.guesses))
        hit = None
        if rolled_back:
            start = tokens[: matched + 1]
            hit = next((b for b in self.branches if b.drafts[: matched + 1] == start), None)
        if hit:
            self.branches.remove(hit)
            matched = common_prefix(hit.drafts, tokens)
        self.drop_branches()
        if hit:
            self._model.promote(hit.cache, main.cache)
            self.main = main = hit
        if matched < len(tokens):
            self._model.truncate(main.cache, len(main.committed) + matched)
            main.guesses = []
        else:
            main.guesses = main.guesses[matched:]
        main.committed += tokens
        return rolled_back, hit is not None and bool(main.guesses)

    def reach(self, odds: Sequence[float]) -> float:
        """The chance that every draft so far is accepted."""
        reach = 1.0
        for guess in self.main.guesses:
            reach *= odds[confidence_level(guess.probabilities[0])]
        return reach

    def turning_points(self, odds: Sequence[float]) -> Iterator[tuple[float, int, int]]:
        """(chance, position, rank) of each runner-up token that this round might end on."""
        reach = 1.0
        for position, guess in enumerate(self.main.guesses[: self.verify + 1]):
            best = guess.probabilities[0]
            accepted = odds[confidence_level(best)]
            for rank in range(1, len(guess.tokens)):
                share = guess.probabilities[rank] / max(1 - best, 1e-6)
                yield reach * (1 - accepted) * min(1.0, share), position, rank
            reach *= accepted

    def branch(self, position: int, rank: int, length: int) -> None:
        main = self.main
        cache = self._model.fork(main.cache, len(main.committed) + position)
        if cache is not None:
            guess = main.guesses[position]
            runner_up = Guess(guess.tokens[rank:], guess.probabilities[rank:])
            guesses = [*main.guesses[:position], runner_up]
            self.branches.append(DraftSequence(main.committed, guesses, cache, position + length))

    def drop_branches(self) -> None:
        for branch in self.branches:
            self._model.close(branch.cache)
        self.branches = []

    def close(self) -> None:
        self.drop_branches()
        self._drop_successor()
        self._model.close(self.main.cache)

    def _drop_successor(self) -> None:
        if self._successor:
            self._model.close(self._successor[0])
        self._successor = None
