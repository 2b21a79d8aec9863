"""The chat messages that one row of a dataset stands for."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from spectre_runtime.measure.datasets.columns import (
    CATEGORY_COLUMNS,
    PROMPT_COLUMNS,
    QUESTION_COLUMNS,
    column_key,
)

Prompt = list[dict[str, Any]]  # messages, as the chat API takes them

MAX_CHAT_TURNS = 100
MAX_CATEGORY_CHARS = 60
LISTED_COLUMNS = 12

_LIST_COLUMNS = ("messages", "conversations", "conversation", "turns")
_LETTER = re.compile(r"[^\W\d]")
_ID_COLUMN = re.compile(r"|(.*[_ ])?(id|uuid|index)", re.IGNORECASE)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),
    "human": "user",
}


class BadRow(ValueError):
    """What is wrong with a row, to be put after its line number."""


class NoPromptColumn(BadRow):
    """It is unclear which column holds the prompt. The message lists the candidates."""

    def __init__(self, row: object, problem: str) -> None:
        names = ", ".join(f'"{name:.40}"' for name in text_columns(row)[:LISTED_COLUMNS])
        super().__init__(f"{problem}. Columns with text: {names}" if names else problem)


class Conversation(NamedTuple):
    prompt: Prompt
    follow_ups: tuple[str, ...] = ()  # each is sent after the answer to the turn before
    category: str | None = None
    column: str | None = None  # that held the prompt


def user_prompt(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


def conversation_from_row(
    row: object, column: str | None = None, category_column: str | None = None
) -> Conversation | None:
    """None for a row with nothing to send: the ShareGPT dumps and text corpora have many."""
    if isinstance(row, str) and column is None:
        return Conversation(user_prompt(_text(row, "the prompt")))
    fields = row_fields(row)
    category = row_category(fields, category_column)
    if column is None and isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        fields = row_fields(fields["body"])
    key = column_key(column) if column else prompt_column(fields)
    if key is None or key not in fields:
        wanted = f'"{column}"' if column else '"messages", "prompt" or other well-known column'
        raise NoPromptColumn(row, f"the row has no {wanted}")
    value = fields[key]
    if key in _LIST_COLUMNS and isinstance(value, str):
        value = list_in_cell(value, key)
    if key in _LIST_COLUMNS or isinstance(value, list):
        prompt, follow_ups = _from_list(value, key)
    elif key == "text" and isinstance(value, str) and not value.strip():
        return None
    else:
        text, follow_ups = _text(value, f'"{key}"'), ()
        prompt = (
            user_prompt(text) if column or key == "prompt" else _with_context(text, key, fields)
        )
    return Conversation(prompt, follow_ups, category, key) if prompt else None


def row_fields(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadRow("the row is not a JSON object")
    return {column_key(name): value for name, value in row.items() if value is not None}


def row_category(fields: dict[str, Any], column: str | None = None) -> str | None:
    for key in [column_key(column)] if column else CATEGORY_COLUMNS:
        if isinstance(value := fields.get(key), str | int) and (category := str(value).strip()):
            # A lone surrogate, which JSON can spell, could not be written to the result.
            category = category[:MAX_CATEGORY_CHARS].encode(errors="replace").decode()
            return unicodedata.normalize("NFKC", category)
    return None


def prompt_column(fields: dict[str, Any]) -> str | None:
    """The column that holds the prompt, if it has a well-known name."""
    for key in PROMPT_COLUMNS:
        # A table of conversations may count their turns in a column of that name.
        if key in fields and (key not in ("turns", "conversation") or _is_list(fields[key])):
            return key
    questions = [key for key in QUESTION_COLUMNS if key in fields]
    if len(questions) > 1:
        raise NoPromptColumn(fields, "several columns may hold the prompt")
    return questions[0] if questions else None


def text_columns(row: object) -> list[str]:
    """The columns that could hold a prompt, as the file spells them."""
    return [
        name
        for name, value in (row.items() if isinstance(row, dict) else ())
        if isinstance(value, list) or (isinstance(value, str) and _LETTER.search(value))
        if column_key(name) not in CATEGORY_COLUMNS and not _ID_COLUMN.fullmatch(name)
    ]


def list_in_cell(cell: str, key: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise BadRow(f'"{key}" is not a list in JSON') from None


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _with_context(text: str, key: str, fields: dict[str, Any]) -> Prompt:
    """Alpaca's input and Dolly's context follow the instruction; a passage goes first."""

    def first_of(*keys: str) -> list[str]:
        values = (str(fields[k]) for k in keys if type(fields.get(k)) in (str, int))
        return [value for value in values if value.strip()][:1]

    if key == "instruction":
        parts = [text, *first_of("input", "context")]
    else:
        parts = [*first_of("context"), text]
    system = [{"role": "system", "content": each} for each in first_of("system", "systemprompt")]
    return system + user_prompt("\n\n".join(parts))


def _from_list(value: object, key: str) -> tuple[Prompt | None, tuple[str, ...]]:
    """The first request, and the user's later turns."""
    if not isinstance(value, list):
        raise BadRow(f'"{key}" is not a list')
    if key in ("conversations", "conversation"):
        return _from_sharegpt(value), ()
    if key == "messages" or (value and isinstance(value[0], dict)):
        return _from_messages(value), ()
    if not 1 <= len(value) <= MAX_CHAT_TURNS:
        raise BadRow(f'"{key}" has {len(value)} turns, and needs 1 to {MAX_CHAT_TURNS}')
    first, *later = (_text(turn, f'a turn in "{key}"') for turn in value)
    return user_prompt(first), tuple(later)


def _from_messages(messages: object) -> Prompt:
    prompt = []
    for fields in _turns(messages, '"messages"'):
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
        raise BadRow('"messages" has no user message')
    return prompt


def _from_sharegpt(conversation: object) -> Prompt | None:
    system: Prompt = []
    for fields in _turns(conversation, '"conversations"'):
        role = _role(fields.get("from", fields.get("role")))
        text = fields.get("value", fields.get("content"))
        if not isinstance(text, str):
            raise BadRow('a turn has no text as its "value"')
        if role == "system":
            system = [{"role": role, "content": text}]
        elif role == "user" and text.strip():
            return system + user_prompt(text)
    return None


def _turns(value: object, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise BadRow(f"{name} is not a list")
    return [_fields(turn, f"an entry of {name}") for turn in value]


def _fields(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{name} is not a JSON object")
    return {key.strip().lower(): field for key, field in value.items()}


def _role(value: object) -> str:
    role = _ROLES.get(value.strip().lower()) if isinstance(value, str) else None
    if role is None:
        raise BadRow(f"{value!r:.40} is not a role such as user, assistant or system")
    return role


def _text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadRow(f"{name} is empty or is not text")
    return value
