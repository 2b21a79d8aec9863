"""An SGLang command line after `spectre up` or `spectre drafter`.

What spectre has a setting for becomes its own flag. The rest is passed on to the server.
"""

from typing import Any

from typer.core import TyperCommand

from spectre_cli.options.flags import setting_named
from spectre_runtime.deploy.settings import DrafterSettings, ServerSettings, UpSettings
from spectre_runtime.deploy.sglang_args.flags import (
    FLAG,
    SglangFlags,
    bare_word_mistake,
    find_option,
)
from spectre_runtime.deploy.sglang_args.refusals import refuse


class SglangCommand(TyperCommand):
    """Leaves the flags for SGLang in the context's `args`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # completion, of a line that is not whole yet
            ctx.ignore_unknown_options = True
            return super().parse_args(ctx, args)
        if {"--help", "-h"} & set(args):
            return super().parse_args(ctx, ["--help"])
        takes_value = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
        }
        kind = UpSettings if "--target" in takes_value else DrafterSettings
        own, passed_on = _split(kind, [word for word in args if word != "--"], takes_value)
        super().parse_args(ctx, own)
        ctx.args = passed_on
        return passed_on


def usual_flag(kind: type[ServerSettings], written: str) -> str:
    """spectre's name for a flag if it is a setting, or else SGLang's, or else as written."""
    flag = written.replace("_", "-")
    if not setting_named(kind, flag) and (option := find_option(flag)):
        flag = option.name
    declared = setting_named(kind, flag) if flag.startswith("--") else None
    return declared.flag if declared else flag


def _split(
    kind: type[ServerSettings], words: list[str], takes_value: dict[str, bool]
) -> tuple[list[str], list[str]]:
    """The words for Typer and those for SGLang. `takes_value` has the command's own flags."""
    own: list[str] = []
    others: list[str] = []
    bare: list[str] = []
    values_go_to, rest = bare, iter(words)
    for word in rest:
        if not FLAG.fullmatch(word):
            values_go_to.append(word)
            continue
        written, equals, value = word.partition("=")
        flag = written if written in takes_value else usual_flag(kind, written)
        values_go_to = bare if flag in takes_value else others
        if takes_value.get(flag) and not equals and (following := next(rest, None)) is not None:
            equals, value = "=", following  # which may itself look like a flag
        (own if flag in takes_value else others).append(flag + equals + value)
    flags = SglangFlags(others, own_flags=takes_value)
    refuse(flags.mistakes)
    bare += flags.bare_words
    model_flag = usual_flag(kind, "--model-path")
    if bare and not any(word.startswith(f"{model_flag}=") for word in own):
        own.append(f"{model_flag}={bare.pop(0)}")
    refuse([bare_word_mistake(words, word) for word in bare[:1]])
    return own, [word for mention in flags.mentions for word in mention.words()]
