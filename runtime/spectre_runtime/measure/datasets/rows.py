"""The chat messages that one row of a dataset stands for."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from spectre_runtime.measure.datasets import columns, longbench
from spectre_runtime.measure.datasets.columns import column_key, quoted_names

Fields = dict[str, Any]  # a JSON object
Prompt = list[Fields]  # messages, as the chat API takes them

MAX_ROW_CHARS = 64 * 2**20
MAX_CHAT_TURNS = 100
MAX_CATEGORY_CHARS = 60

_LIST_COLUMNS = ("messages", "conversations", "conversation", "turns")
_LETTER = re.compile(r"[^\W\d]")
_ID_COLUMN = re.compile(r"|(.*[_ ])?(id|uuid|index)", re.IGNORECASE)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),
    "human": "user",
}


class BadRow(ValueError):
    def __init__(
        self, problem: str, remedy: str = "Fix or remove the row", line: int | str = 0
    ) -> None:
        """Without `line`, it is the row that was read last."""
        super().__init__(problem)
        self.remedy, self.line = remedy, line


class Conversation(NamedTuple):
    prompt: Prompt
    follow_ups: tuple[str, ...] = ()  # each is sent after the answer to the turn before
    category: str | None = None
    column: str | None = None  # that held the prompt
    may_be_cut: bool = False  # in the middle, to fit the target's context


def user_prompt(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


def conversation_from_row(
    row: object, column: str | None, category_column: str | None
) -> Conversation | None:
    """None for a row with nothing to send: the ShareGPT dumps and text corpora have many."""
    if isinstance(row, str) and column is None:
        return Conversation(user_prompt(_text(row, "the prompt")))
    fields = row_fields(row)
    category = row_category(fields, category_column)
    if column is None and isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        fields = row_fields(row := fields["body"])
        if "input" in fields:
            return Conversation(_from_responses_request(fields), (), category, "input")
    key = column_key(column) if column else _prompt_column(fields)
    if column is None and (document := _from_longbench(key, fields)):
        category = category or row_category(fields, "domain" if key else "dataset")
        return Conversation(user_prompt(document), (), category, "context", may_be_cut=True)
    if key is None or key not in fields:
        wanted = f'"{column}"' if column else '"messages", "prompt" or other well-known column'
        raise _unclear_column(row, f"the row has no {wanted}")
    value, follow_ups = fields[key], []
    if key in ("conversations", "conversation"):
        prompt = _from_sharegpt(list_in_cell(value, key))
    elif key in _LIST_COLUMNS or isinstance(value, list):
        turns = list_in_cell(value, key)
        if key == "messages" or (turns and isinstance(turns[0], dict)):
            prompt = _from_messages(turns)
        elif 1 <= len(turns) <= MAX_CHAT_TURNS:
            first, *follow_ups = (_text(turn, f'a turn in "{key}"') for turn in turns)
            prompt = user_prompt(first)
        else:
            raise BadRow(f'"{key}" has {len(turns)} turns, and needs 1 to {MAX_CHAT_TURNS}')
    elif key == "text" and isinstance(value, str) and not value.strip():
        return None
    elif column or key == "prompt":
        prompt = user_prompt(_text(value, f'"{key}"'))
    else:
        prompt = _with_context(key, fields)
    return Conversation(prompt, tuple(follow_ups), category, key) if prompt else None


def row_fields(row: object, name: str = "the row") -> Fields:
    if not isinstance(row, dict):
        raise BadRow(f"{name} is not a JSON object")
    return {column_key(key): value for key, value in row.items() if value is not None}


def row_category(fields: Fields, column: str | None) -> str | None:
    category = _first_of(fields, *[column_key(column)] if column else columns.CATEGORY_COLUMNS)
    # A lone surrogate, which JSON can spell, could not be written to the result.
    category = category.strip()[:MAX_CATEGORY_CHARS].encode(errors="replace").decode()
    return unicodedata.normalize("NFKC", category) or None


def text_columns(row: object) -> list[str]:
    """The columns that could hold a prompt, as the file spells them."""
    return [
        name
        for name, value in (row.items() if isinstance(row, dict) else ())
        if isinstance(value, list) or (isinstance(value, str) and _LETTER.search(value))
        if column_key(name) not in columns.CATEGORY_COLUMNS and not _ID_COLUMN.fullmatch(name)
    ]


def list_in_cell(value: object, name: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f'"{name}" is not a list in JSON') from None
    if not isinstance(value, list):
        raise BadRow(f'"{name}" is not a list')
    return value


def _prompt_column(fields: Fields) -> str | None:
    for key in filter(fields.__contains__, columns.PROMPT_COLUMNS):
        # A table of conversations may count their turns in a column of that name.
        if key not in ("turns", "conversation") or str(fields[key]).lstrip().startswith("["):
            return key
    questions = [key for key in columns.QUESTION_COLUMNS if key in fields]
    if len(questions) > 1:
        raise _unclear_column(fields, "several columns may hold the prompt")
    return questions[0] if questions else None


def _unclear_column(row: object, problem: str) -> BadRow:
    if names := quoted_names(text_columns(row)):
        remedy = "Name one with --prompt-column, or fix the row"
        return BadRow(f"{problem}. Columns with text: {names}", remedy)
    return BadRow(problem)


def _with_context(key: str, fields: Fields) -> Prompt:
    """Alpaca's input and Dolly's context follow the instruction; a passage goes first."""
    text = _text(fields[key], f'"{key}"')
    if key == "instruction":
        parts = (text, _first_of(fields, "input", "context"))
    else:
        parts = (_first_of(fields, "context"), text)
    system = _system_prompt(_first_of(fields, "system", "systemprompt"))
    return system + user_prompt("\n\n".join(filter(None, parts)))


def _from_longbench(key: str | None, fields: Fields) -> str | None:
    if key == "question" and longbench.is_version_2(fields):
        choices = {letter: str(fields[name]) for letter, name in longbench.CHOICE_COLUMNS.items()}
        context, question = (_text(fields.get(name), f'"{name}"') for name in ("context", key))
        return longbench.choice_text(context, question, choices)
    if key is None and longbench.is_version_1(fields):
        context, question = _text(fields["context"], '"context"'), _first_of(fields, "input")
        return longbench.task_text(context, question, _first_of(fields, "dataset"))
    return None


def _from_messages(messages: list[object]) -> Prompt:
    prompt = []
    for message in messages:
        if not isinstance(message, dict):
            raise BadRow("a message is not a JSON object")
        fields = {key.strip().lower(): field for key, field in message.items()}
        role, content = _role(fields.get("role")), fields.get("content")
        if role == "user" and not (isinstance(content, list) and content):
            _text(content, 'a user message\'s "content"')
        elif not isinstance(content, str | list) and "tool_calls" not in fields:
            raise BadRow(f'a message from the {role} has no text as its "content"')
        prompt.append({**fields, "role": role})
    # Logs and training sets end with the answer, which is the server's to give.
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    if not any(message["role"] == "user" for message in prompt):
        raise BadRow("the row has no user message")
    return prompt


def _from_sharegpt(turns: list[object]) -> Prompt:
    system: Prompt = []
    for fields in (row_fields(turn, "a turn") for turn in turns):
        role = _role(fields.get("from", fields.get("role")))
        text = fields.get("value", fields.get("content"))
        if not isinstance(text, str):
            raise BadRow('a turn has no text as its "value"')
        if role == "system":
            system = _system_prompt(text)
        elif role == "user" and text.strip():
            return system + user_prompt(text)
    return []


def _from_responses_request(body: Fields) -> Prompt:
    """The chat messages for a request to /v1/responses. Earlier reasoning is not sent back."""
    items = body["input"] if isinstance(body["input"], list) else user_prompt(body["input"])
    messages = [_in_chat_form(item) for item in items if not _is_reasoning(item)]
    return _system_prompt(_first_of(body, "instructions")) + _from_messages(messages)


def _is_reasoning(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") == "reasoning"


def _in_chat_form(item: object) -> object:
    match item:
        case {"role": role, "content": list(parts)}:
            return {"role": role, "content": [_in_chat_form(part) for part in parts]}
        case {"role": role, "content": content}:
            return {"role": role, "content": content}
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            function = {"name": name, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": output}
    raise BadRow(f'{item!r:.60} in "input" cannot be sent in a chat request')


def _system_prompt(text: str) -> Prompt:
    return [{"role": "system", "content": text}] if text else []


def _first_of(fields: Fields, *keys: str) -> str:
    """The first of these columns that is not blank, or an empty string."""
    values = (str(fields[key]) for key in keys if isinstance(fields.get(key), str | int))
    return next(filter(str.strip, values), "")


def _role(value: object) -> str:
    if role := _ROLES.get(str(value).strip().lower()):
        return role
    raise BadRow(f"{value!r:.40} is not a role such as user, assistant or system")


def _text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadRow(f"{name} is empty or is not text")
    return value
