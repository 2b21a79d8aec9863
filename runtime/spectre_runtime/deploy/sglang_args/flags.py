"""The flags that the user passes on to SGLang, read as its own parser will read them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile


@dataclass(frozen=True)
class SglangFlags:
    words: tuple[str, ...] = ()

    def has(self, *names: str) -> bool:
        return self.values(*names) is not None

    def text(self, *names: str) -> str | None:
        return next(iter(self.values(*names) or ()), None)

    def number(self, *names: str) -> int | None:
        """None too for a value that is no whole number, which SGLang will refuse itself."""
        return next(iter(self.numbers(*names)), None)

    def numbers(self, *names: str) -> list[int]:
        words = self.values(*names) or ()
        return [int(word) for word in words if re.fullmatch(r"-?\d{1,18}", word)]

    def values(self, *names: str) -> Sequence[str] | None:
        """Those of the last mention. SGLang accepts any unambiguous start of a flag."""
        for flag, values in reversed(self._mentions):
            if len(flag) > 3 and any(name.startswith(flag) for name in names):
                return values
        return None

    @cached_property
    def _mentions(self) -> list[tuple[str, list[str]]]:
        mentions = []
        for position, word in enumerate(self.words):
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                following = takewhile(lambda w: not w.startswith("--"), self.words[position + 1 :])
                mentions.append((flag, [value] if equals else list(following)))
        return mentions
