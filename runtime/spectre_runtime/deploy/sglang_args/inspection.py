"""A plan, checked by SGLang's own parser. That takes some ten seconds, so it is often left out."""

import difflib
import re
from collections.abc import Sequence

import msgspec

from spectre_runtime.deploy.engine_process import ask_engine
from spectre_runtime.deploy.models.files import Model, read_json
from spectre_runtime.deploy.planning.plan import Launch, WorkerPlan
from spectre_runtime.deploy.settings import ServerSettings
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import WORKER_MODULE, Inspection, Parsers, Verdict

INSPECTION_MODULE = "spectre_runtime.engine.queries.inspection"

_INVALID_CHOICE = re.compile(r"argument (\S+): invalid choice: '(.*)' \(choose from (.*)\)")


def passes_on_flags(settings: ServerSettings) -> bool:
    named = {settings.tool_call_parser, settings.reasoning_parser} - {"auto", "off"}
    return bool(named or settings.draft_args or getattr(settings, "target_args", ()))


def inspected(launch: Launch, settings: ServerSettings) -> Launch:
    """The same launch with its parsers named. Raises what SGLang or the target would refuse."""
    workers = launch.plan.workers
    detects = "auto" in (settings.tool_call_parser, settings.reasoning_parser)
    if passes_on_flags(settings) or (detects and any(map(_has_chat_template, launch.models))):
        found = [parsers_or_error(verdict) for verdict in verdicts(workers)]
    else:
        found = [Parsers()] * len(workers)
    named = (msgspec.structs.replace(w, parsers=p) for w, p in zip(workers, found, strict=True))
    plan = msgspec.structs.replace(launch.plan, workers=tuple(named))
    return msgspec.structs.replace(launch, plan=plan)


def verdicts(workers: Sequence[WorkerPlan]) -> list[Verdict]:
    questions = [
        Inspection(w.command.argv[w.command.argv.index(WORKER_MODULE) + 1 :], w.role == "target")
        for w in workers
    ]
    return ask_engine(INSPECTION_MODULE, questions, list[Verdict])


def check_with_sglang(target_args: Sequence[str], draft_args: Sequence[str]) -> None:
    """Flags alone, with no model."""
    questions = [
        Inspection(("--model-path", "none", *arguments), speculates)
        for arguments, speculates in ((target_args, True), (draft_args, False))
    ]
    for verdict in ask_engine(INSPECTION_MODULE, questions, list[Verdict]):
        parsers_or_error(verdict)


def parsers_or_error(verdict: Verdict) -> Parsers:
    if verdict.refusal:
        raise UsageError(verdict.refusal)
    if not verdict.parser_error:
        return verdict.parsers
    if found := _INVALID_CHOICE.fullmatch(verdict.parser_error):
        flag, value, choices = found[1], found[2], re.findall(r"[^', ]+", found[3])
        nearest = difflib.get_close_matches(value.lower(), choices, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise UsageError(f"{flag} cannot be {value!r}.{hint} Use one of: {', '.join(choices)}.")
    raise UsageError(
        f"SGLang's parser refuses these flags: {verdict.parser_error}. "
        "`sglang serve --help` describes them."
    )


def _has_chat_template(model: Model) -> bool:
    config = model.folder / "tokenizer_config.json"
    return (model.folder / "chat_template.jinja").is_file() or (
        config.is_file() and bool(read_json(config).get("chat_template"))
    )
