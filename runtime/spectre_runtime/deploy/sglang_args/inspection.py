"""Workers' flags, checked by SGLang's own parser, which takes some ten seconds to import."""

import re
from collections.abc import Iterable, Sequence

from spectre_runtime.deploy.engine_process import ask_engine
from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import suggestion
from spectre_runtime.worker_spec import Inspection, Parsers, Verdict

_INVALID_CHOICE = re.compile(r"argument (\S+): invalid choice: '(.*)' \(choose from (.*)\)")


def inspect_workers(workers: Iterable[Inspection]) -> list[Parsers]:
    """The parsers that each worker would choose. Raises what SGLang or the target would refuse."""
    module = "spectre_runtime.engine.queries.inspection"
    return list(map(_parsers_or_error, ask_engine(module, list(workers), list[Verdict])))


def check_with_sglang(target_args: Sequence[str], draft_args: Sequence[str]) -> None:
    """Flags alone, with no model."""
    inspect_workers(
        Inspection(("--model-path", "none", *arguments), speculates)
        for arguments, speculates in ((target_args, True), (draft_args, False))
    )


def _parsers_or_error(verdict: Verdict) -> Parsers:
    if verdict.refusal:
        raise UsageError(verdict.refusal)
    if not verdict.parser_error:
        return verdict.parsers
    if found := _INVALID_CHOICE.fullmatch(verdict.parser_error):
        flag, value, choices = found[1], found[2], re.findall(r"[^', ]+", found[3])
        hint = suggestion(value, choices, cutoff=0.6)
        raise UsageError(f"{flag} cannot be {value!r}.{hint} Use one of: {', '.join(choices)}.")
    raise UsageError(
        f"SGLang's parser refuses these flags: {verdict.parser_error}. "
        "`sglang serve --help` describes them."
    )
