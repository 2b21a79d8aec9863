"""For a dry run: SGLang's own parser reads the workers' command lines, and nothing starts.

With `--flags` it prints the lines of deploy/sglang_flags.txt instead.
"""

import argparse
import gc
import os
import sys
from typing import NoReturn

import msgspec

from spectre_runtime.engine.startup.arguments import CPU_ATTENTION
from spectre_runtime.worker_spec import Inspection, Verdict


class _Refused(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _Refused(message)


def sglang_parser() -> argparse.ArgumentParser:
    from spectre_runtime.engine.sglang_api.arguments import (
        add_attention_backend_choices,
        add_server_flags,
    )

    add_attention_backend_choices([CPU_ATTENTION])
    parser = _Parser(add_help=False)
    add_server_flags(parser)
    return parser


def flag_lines(parser: argparse.ArgumentParser) -> list[str]:
    """One line for each option, with its other spellings."""
    options = ([n for n in a.option_strings if n.startswith("--")] for a in parser._actions)
    lines = (
        " ".join(name for name in names if name.startswith("--no-") == negated)
        for names in options
        for negated in (False, True)
    )
    return sorted(filter(None, lines))


def inspect(parser: argparse.ArgumentParser, worker: Inspection) -> Verdict:
    from spectre_runtime.engine.sglang_api.arguments import from_parsed_flags
    from spectre_runtime.engine.startup.parsers import choose_parsers
    from spectre_runtime.engine.target.unsupported import refusal

    try:
        server_args = from_parsed_flags(parser.parse_args(worker.arguments))
    except (_Refused, ValueError) as error:
        return Verdict(parser_error=str(error))
    if worker.speculates and (why := refusal(server_args)):
        return Verdict(refusal=why)
    return Verdict(parsers=choose_parsers(server_args))


def main() -> None:
    gc.disable()  # importing makes millions of objects and no garbage
    sys.modules.update(dict.fromkeys(["flashinfer", "cutlass"]))  # type: ignore[arg-type]
    parser = sglang_parser()
    if sys.argv[1:] == ["--flags"]:
        print("\n".join(flag_lines(parser)))
        return
    workers = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Inspection])
    verdicts = [inspect(parser, worker) for worker in workers]
    print(f"\n{msgspec.json.encode(verdicts).decode()}", flush=True)
    os._exit(0)  # unloading torch would take seconds


if __name__ == "__main__":
    main()
