"""For a dry run: SGLang's own parser reads the workers' command lines, and nothing starts.

With `--flags` it prints the lines of deploy/sglang_args/sglang_flags.txt instead.
"""

import argparse
import sys
from typing import NoReturn

import msgspec
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.server_args import ServerArgs

from spectre_runtime.engine.startup.arguments import CPU_ATTENTION
from spectre_runtime.engine.startup.parsers import choose_parsers
from spectre_runtime.engine.target.unsupported import refusal
from spectre_runtime.worker_spec import Inspection, Verdict

_TYPE_NAMES = {"int": "int", "float": "float", "human_readable_int": "size"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def sglang_parser() -> argparse.ArgumentParser:
    add_attention_backend_choices([CPU_ATTENTION])
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    return parser


def flag_lines(parser: argparse.ArgumentParser) -> list[str]:
    """A line for each option, and one for its negation."""
    lines = []
    for action in parser._actions:
        kind = _TYPE_NAMES.get(getattr(action.type, "__name__", ""), "text")
        values = "" if action.nargs == 0 else f": {kind} {action.nargs or ''}".rstrip()
        for negated in (False, True):
            if names := [n for n in action.option_strings if n.startswith("--no-") == negated]:
                lines.append(" ".join(names) + values)
    return sorted(lines)


def inspect(parser: argparse.ArgumentParser, worker: Inspection) -> Verdict:
    try:
        server_args = ServerArgs.from_cli_args(parser.parse_args(worker.arguments))
    except ValueError as error:
        return Verdict(parser_error=str(error))
    if worker.speculates and (why := refusal(server_args)):
        return Verdict(refusal=why)
    return Verdict(parsers=choose_parsers(server_args))


if __name__ == "__main__":
    if sys.argv[1:] == ["--flags"]:
        print("\n".join(flag_lines(sglang_parser())))
    else:
        parser, workers = sglang_parser(), msgspec.json.decode(input(), type=list[Inspection])
        verdicts = [inspect(parser, worker) for worker in workers]
        print(f"\n{msgspec.json.encode(verdicts).decode()}")
