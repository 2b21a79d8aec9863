"""The tool-call and reasoning parsers for a model: SGLang's detection, with its gaps filled."""

import json
from pathlib import Path

import msgspec
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.parser.template_detection import resolve_auto_parsers
from sglang.srt.server_args import ServerArgs

from spectre_runtime.worker_spec import Parsers

# Formats that SGLang parses and does not detect, by what their chat templates hold. ChatML
# comes last: models that use it write calls as Qwen does, even where the template has no tools.
_TOOL_FORMATS = (
    ("qwen", ("<tool_call>",)),
    ("llama3", ("<|start_header_id|>", "ipython")),
    ("mistral", ("[TOOL_CALLS]",)),
    ("qwen", ("<|im_start|>",)),
)


def choose_parsers(server_args: ServerArgs) -> Parsers:
    """Takes arguments that are not resolved yet. Only a parser that is `auto` is chosen."""
    tools, reasoning = server_args.tool_call_parser, server_args.reasoning_parser
    if "auto" not in (tools, reasoning):
        return Parsers(tools, reasoning)
    found = Parsers() if server_args.skip_tokenizer_init else _detect(server_args)
    return Parsers(
        found.tool_call if tools == "auto" else tools,
        found.reasoning if reasoning == "auto" else reasoning,
    )


def _detect(server_args: ServerArgs) -> Parsers:
    tokenizer = server_args.tokenizer_path or server_args.model_path
    copy = msgspec.structs.replace(server_args, tokenizer_path=tokenizer)
    resolve_auto_parsers(copy)
    detected = resolving_view(copy)
    tools, reasoning = detected.tool_call_parser, detected.reasoning_parser
    template = _template(server_args.chat_template, Path(tokenizer))
    # SGLang takes any model that always thinks for DeepSeek's, Qwen3's Thinking models included.
    if tools is None or (tools == "deepseekv3" and "<tool_call>" in template):
        known = (name for name, signs in _TOOL_FORMATS if all(sign in template for sign in signs))
        tools = next(known, None)
    # This parser takes all text for thought until </think>. SGLang chooses it for any template
    # that mentions the tag, which would empty the replies of a model that does not think.
    if reasoning == "deepseek-r1" and template and not _opens_thought(template):
        reasoning = None
    return Parsers(tools, reasoning)


def _opens_thought(template: str) -> bool:
    prompt = template.rpartition("add_generation_prompt")[2]
    return prompt.count("<think>") > prompt.count("</think>")


def _template(chosen: str | None, folder: Path) -> str:
    """The text of the Jinja template in use. Empty for one of SGLang's own."""
    file, config = Path(chosen or folder / "chat_template.jinja"), folder / "tokenizer_config.json"
    if file.suffix == ".jinja" and file.is_file():
        return file.read_text(encoding="utf-8")
    if chosen or not config.is_file():
        return ""
    return str(json.loads(config.read_bytes()).get("chat_template") or "")
