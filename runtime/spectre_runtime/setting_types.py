"""How a setting is declared, and how its value is read.

A setting is a struct's field whose type is `Annotated[kind, Setting(...)]`. Its flag, help text,
SPECTRE_* variable and profile key all follow from that field.
"""

import difflib
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Meta

from spectre_runtime.errors import UsageError

# The groups of `--help`, in order.
GROUPS = ("Models", "Serving", "Speculation", "Placement", "Shared drafters", "Lifecycle")
MODELS, SERVING, SPECULATION, PLACEMENT, LINK, LIFECYCLE = GROUPS

# A description finishes the sentence "Use ...", in the error for a value that does not fit.
Text = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z", description="1 to 4096 characters")]
Texts = Annotated[
    tuple[Text, ...], Meta(max_length=16, description="a name, or a list of at most 16")
]
Arguments = Annotated[
    tuple[Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")], ...],
    Meta(description="SGLang's flags, quoted as in a shell"),
]
Key = Annotated[
    str, Meta(pattern=r"\A[!-~]{1,512}\Z", description="1 to 512 ASCII characters, no spaces")
]
ParserName = Annotated[
    str, Meta(pattern=r"\A\w[\w.-]{0,63}\Z", description="auto, off, or one of SGLang's parsers")
]
Port = Annotated[int, Meta(ge=1, le=65535, description="a port from 1 to 65535")]
Count = Annotated[int, Meta(ge=1, le=10**8, description="a whole number from 1 to 100000000")]
Share = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")]
Seconds = Annotated[float, Meta(ge=0, le=86400, description="seconds, from 0 to 86400")]
Timeout = Annotated[float, Meta(ge=1, le=86400, description="seconds, from 1 to 86400")]
Indices = Annotated[
    tuple[Annotated[int, Meta(ge=0)], ...],
    Meta(min_length=1, description="a list of numbers such as 0,1 or 0-3"),
]

_TRUTH = {"on": True, "yes": True, "true": True, "off": False, "no": False, "false": False}


class Setting(NamedTuple):
    group: str
    metavar: str | None  # None for a switch. MODEL, FILE and FOLDER may be paths; KEY is secret.
    help: str
    default: str | None = None  # in words, where the field's own default is None
    also: tuple[str, ...] = ()  # other flags for it, such as SGLang's and vLLM's
    needs: tuple[Literal["cpu", "drafter"], ...] = ()  # without which it has no effect


class Declaration(NamedTuple):
    name: str
    kind: Any
    default: Any
    setting: Setting

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"SPECTRE_{self.name.upper()}"

    @property
    def choices(self) -> list[str]:
        return ["auto", "off"] if self.takes(ParserName) else _choices(self.kind)

    def takes(self, kind: Any) -> bool:
        return kind in _parts(self.kind)


def _declarations(struct: type[msgspec.Struct]) -> dict[str, Declaration]:
    return {
        field.name: Declaration(field.name, field.type, field.default, part)
        for field in msgspec.structs.fields(struct)
        for part in get_args(field.type)
        if isinstance(part, Setting)
    }


declarations: Callable[[type[msgspec.Struct]], dict[str, Declaration]] = cache(_declarations)


def convert(value: object, kind: Any, where: str, secret: bool = False) -> Any:
    """A value of `kind`, from text as typed or from a file. `where` names its origin."""
    try:
        return msgspec.convert(_parsed(value, kind), kind, strict=False)
    except (msgspec.ValidationError, ValueError):
        choices = _choices(kind)
        plain = "true or false" if bool in _parts(kind) else "a whole number"
        described = (part.description for part in _parts(kind) if isinstance(part, Meta))
        allowed = next(described, f"one of {', '.join(choices)}" if choices else plain)
        shown = "that" if secret else f"{value!r:.80}"
        hint = suggestion(value, choices) if isinstance(value, str) else ""
        raise UsageError(f"{where} cannot be {shown}. Use {allowed}.{hint}") from None


def whole_number(text: str) -> int:
    """With the suffixes that SGLang takes for sizes: 32k is 32,000, and 32Ki is 32,768."""
    if found := re.fullmatch(r"(\d+)([KMGT])i", text.strip()):
        number = int(found[1]) * 1024 ** (1 + "KMGT".index(found[2]))
    elif found := re.fullmatch(r"(\d+(?:\.\d+)?)([kMGT])", text.strip()):
        number = int(Decimal(found[1]) * 1000 ** (1 + "kMGT".index(found[2])))
    else:
        number = int(text)
    if abs(number) >= sys.maxsize:
        raise ValueError(text)
    return number


def suggestion(wrong: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def _parsed(value: Any, kind: Any) -> object:
    parts = list(_parts(kind))
    if Indices in parts:
        listed = value if isinstance(value, list) else str(value).split(",")
        return [number for entry in listed for number in _range(str(entry))]
    if not isinstance(value, str):
        return value
    if Arguments in parts:
        return shlex.split(value)
    if Texts in parts:
        return [value]
    word = value.strip()
    if bool in parts:
        return _TRUTH.get(word.lower(), word)
    if float in parts:
        return float(word)
    if int in parts:
        return whole_number(word.removesuffix(".0"))
    return word.lower() if _choices(kind) or ParserName in parts else word


def _range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text.strip())
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(text)
    return numbers


def _choices(kind: Any) -> list[str]:
    return [word for part in _parts(kind) if get_origin(part) is Literal for word in get_args(part)]


def _parts(kind: Any) -> Iterator[Any]:
    """A type, its annotations, and the members of a union. Outer ones come first."""
    yield kind
    if get_origin(kind) is Annotated:
        # Python flattens nested annotations, which would hide a named type such as `Indices`.
        yield from (Annotated[kind.__origin__, note] for note in kind.__metadata__)
        yield from kind.__metadata__
        yield from _parts(kind.__origin__)
    elif get_origin(kind) not in (Literal, tuple):
        for member in get_args(kind):
            yield from _parts(member)
