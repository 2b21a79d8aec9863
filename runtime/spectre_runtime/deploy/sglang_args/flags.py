"""SGLang's flags, read by argparse as SGLang will read them, but without importing it.

Each line of sglang_flags.txt holds an option's names and, unless it is a switch, its values' type
and argparse's `nargs`. `python -m spectre_runtime.engine.queries.inspection --flags` writes it.
"""

import argparse
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from spectre_runtime.deploy.sglang_args.hints import VLLM_FLAGS, unknown_flag
from spectre_runtime.setting_types import whole_number

FLAG = re.compile(r"--[^\s=]+(=.*)?|-[A-Za-z]+", re.DOTALL)  # unlike -1, which is a value

_TYPES: dict[str, Callable[[str], Any]] = {
    "size": whole_number,
    "int": lambda text: whole_number(str(int(text))),  # as bounded, but with no suffix
    "float": float,
}
_UNKNOWN = "--unknown"  # stands in for a mistyped flag, and takes its values


class Option(NamedTuple):
    name: str  # the first of its names, by which this package knows it
    type: str
    nargs: int | str | None


class Mention(NamedTuple):
    flag: str
    values: tuple[str, ...]

    def words(self) -> list[str]:
        if len(self.values) == 1 and re.match(r"-[^\d.]", self.values[0]):
            return [f"{self.flag}={self.values[0]}"]
        return [self.flag, *self.values]


class SglangFlags:
    """A parsed command line. Where a flag is repeated, its last mention counts."""

    def __init__(self, words: Iterable[str] = (), own_flags: Iterable[str] = ()) -> None:
        """`own_flags` are further flags that a mistyped one may have meant."""
        self.words = tuple(words)
        self.mentions: list[Mention] = []
        self.mistakes: list[str] = []
        self.bare_words: list[str] = []  # that belong to no flag
        spelled = [self._spelled_out(word, own_flags) for word in self.words]
        try:
            parsed = _parser().parse_known_args(spelled, argparse.Namespace(flags=self))
            self.bare_words = parsed[1]
        except argparse.ArgumentError as error:
            flag = error.argument_name
            self.mistakes.append(
                f"{flag} has no value. Write it as {flag} VALUE."
                if error.message.startswith("expected")
                else f"{flag} is a switch, and takes no value."
            )
        self.given = dict(self.mentions)

    def has(self, *flags: str) -> bool:
        return any(options()[flag].name in self.given for flag in flags)

    def values(self, flag: str) -> tuple[str, ...]:
        return self.given.get(options()[flag].name, ())

    def text(self, flag: str) -> str | None:
        return next(iter(self.values(flag)), None)

    def number(self, flag: str) -> int | None:
        return None if (text := self.text(flag)) is None else whole_number(text)

    def matching(self, patterns: str) -> list[str]:
        return [flag for flag, values in self.given.items() if matches(flag, values, patterns)]

    def without(self, patterns: str) -> tuple[str, ...]:
        """The words of the other flags. A line with a mistake stays whole, to be refused."""
        if self.mistakes or self.bare_words or not (dropped := self.matching(patterns)):
            return self.words
        return tuple(w for each in self.mentions if each.flag not in dropped for w in each.words())

    def _spelled_out(self, word: str, own_flags: Iterable[str]) -> str:
        if not FLAG.fullmatch(word):
            return word
        written, equals, value = word.partition("=")
        if option := find_option(written):
            return option.name + equals + value
        self.mistakes.append(unknown_flag(written, options(), own_flags))
        return _UNKNOWN


def matches(flag: str, values: Sequence[str], patterns: str) -> bool:
    """Patterns are `--flag`, `--start-*`, `--flag=this|that` and `--flag!=this|that`.

    The first with the flag's name decides.
    """
    for pattern in patterns.split():
        name, equals, listed = pattern.partition("=")
        if fnmatchcase(flag, name.removesuffix("!")):
            is_listed = any(value.lower() in listed.lower().split("|") for value in values)
            return not equals or is_listed != name.endswith("!")
    return False


def find_option(flag: str) -> Option | None:
    """SGLang accepts any unambiguous start of a flag."""
    if flag in options() or flag in VLLM_FLAGS:
        return options().get(flag)
    longer = [option for name, option in options().items() if name.startswith(flag)]
    return longer[0] if len(longer) == 1 else None


def bare_word_mistake(words: Sequence[str], word: str) -> str:
    """Does not quote the word, which may be a part of a key."""
    before = [each for each in words[: words.index(word)] if FLAG.fullmatch(each)]
    where = f"after {before[-1].partition('=')[0]}" if before else "at the start"
    return f"A word {where} belongs to no flag. Quote it or drop it."


@cache
def options() -> dict[str, Option]:
    """By each of their names."""
    text = resources.files(__package__).joinpath("sglang_flags.txt").read_text(encoding="utf-8")
    found: dict[str, Option] = {}
    for line in text.splitlines():
        names, _, values = line.partition(": ")
        kind, _, nargs = values.partition(" ")
        option = Option(names.split()[0], kind, (nargs or None) if kind else 0)
        found |= dict.fromkeys(names.split(), option)
    return found


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        texts = (values,) if isinstance(values, str) else tuple(values or ())
        if flag == _UNKNOWN:
            return
        kind = options()[flag].type
        for text in texts:
            try:
                _TYPES.get(kind, str)(text)
            except ValueError:
                remedy = "a number" if kind == "float" else "a whole number"
                namespace.flags.mistakes.append(f"{flag} cannot be {text!r:.80}. Use {remedy}.")
                return
        namespace.flags.mentions.append(Mention(flag, texts))


@cache
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name, _, nargs in {*options().values(), Option(_UNKNOWN, "text", "*")}:
        parser.add_argument(name, action=_Record, nargs=nargs)
    return parser
