"""An SGLang command line after `spectre up` or `spectre drafter`.

What spectre has a setting for becomes its own flag. The rest is passed on to the server.
"""

import re
from typing import Any, NamedTuple

from typer.core import TyperCommand

from spectre_cli.options.flags import PASSED_ON, SGLANG_MODEL, usual_spelling
from spectre_cli.reports.printing import say, stderr
from spectre_runtime.deploy.sglang_args.names import full_name
from spectre_runtime.errors import UsageError

_FLAG = re.compile(r"--[^\s=]+(=.*)?|-[A-Za-z]+", re.DOTALL)  # unlike -1, which is a value
_SIZES = ("--tp", "--dp")  # to which SGLang adds -size


class SplitLine(NamedTuple):
    own: list[str]
    passed_on: list[str]
    names_model: bool  # in SGLang's way: with --model-path, or as a bare word


class SglangCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
        }
        if ctx.resilient_parsing:  # completion, of a line that is not whole yet
            ctx.ignore_unknown_options = True
        elif not {"--help", "-h"} & set(args):
            if any(word.partition("=")[0] == "--config" for word in args):
                from spectre_cli.options.sglang_config import expand_config

                args = expand_config(args)
            args, ctx.meta[PASSED_ON], ctx.meta[SGLANG_MODEL] = split_line(args, options)
        else:
            args = ["--help"]
        return super().parse_args(ctx, args)


def split_line(words: list[str], options: dict[str, bool]) -> SplitLine:
    """`options` has the command's own flags, and whether each takes a value."""
    model_flag = "--target" if "--target" in options else "--model"
    own: list[str] = []
    passed_on: list[str] = []
    names_model = False
    rest = [word for word in words if word != "--"]
    while rest:
        word = rest.pop(0)
        if not _FLAG.fullmatch(word):
            if names_model or model_flag in (each.partition("=")[0] for each in words):
                before = own[-1].partition("=")[0] if own else model_flag
                raise UsageError(f"A word after {before} belongs to no flag. Quote it or drop it.")
            own.append(f"{model_flag}={word}")
            names_model = True
            continue
        written, equals, value = word.partition("=")
        flag = _recognised(written, options)
        if flag == "--model-path":
            flag, names_model = model_flag, True
        if flag not in options:
            passed_on.append(flag + equals + value)
            while rest and not _FLAG.fullmatch(rest[0]):
                passed_on.append(rest.pop(0))
        elif options[flag] and not equals and rest:
            own.append(f"{flag}={rest.pop(0)}")
        else:
            own.append(flag + equals + value)
    return SplitLine(own, _without_idle_dp_attention(passed_on, own), names_model)


def _recognised(written: str, options: dict[str, bool]) -> str:
    """The command's own name for a flag, or else SGLang's."""
    flag = f"--{usual_spelling(written[2:])}" if written.startswith("--") else written
    if flag in options:
        return flag
    name = full_name(f"{flag}-size" if flag in _SIZES else flag, options)
    own = name.removesuffix("-size")
    return own if own in _SIZES and own in options else name


def _without_idle_dp_attention(words: list[str], own: list[str]) -> list[str]:
    """SGLang's recipes for throughput give this flag to models on one replica too."""
    flags = {word.partition("=")[0] for word in (*words, *own)}
    if "--enable-dp-attention" not in flags or flags & {"--dp", "--dp-size", "--attn-dp-size"}:
        return words
    say("warning: --enable-dp-attention has no effect without --dp-size.", "yellow", to=stderr)
    return [word for word in words if word != "--enable-dp-attention"]
