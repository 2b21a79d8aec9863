"""The chat messages that one row of a dataset stands for."""

from typing import Any

Prompt = list[dict[str, Any]]  # messages, as the chat API takes them

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),
    "human": "user",
}


class BadRow(ValueError):
    """What is wrong with a row, to be put after its line number."""


def user_prompt(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


def prompt_from_row(row: object) -> Prompt | None:
    """None for a ShareGPT conversation with no human turn: the public dumps have many."""
    if isinstance(row, str):
        return user_prompt(_text(row, "the prompt"))
    fields = _fields(row, "the row")
    if "body" in fields:  # a line of an OpenAI batch file
        fields = _fields(fields["body"], '"body"')
    if "messages" in fields:
        return _from_messages(fields["messages"])
    if "conversations" in fields:
        return _from_sharegpt(fields["conversations"])
    if "prompt" in fields:
        return user_prompt(_text(fields["prompt"], '"prompt"'))
    raise BadRow('the row has no "messages", "conversations" or "prompt"')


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
