import json

import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.measure import dataset
from spectre_runtime.measure.dataset import read_dataset
from spectre_runtime.measure.datasets.rows import user_prompt

TEXTS = ["Où est la gare ?", "[1] is a footnote\u2028on one line"]
PROMPTS = [user_prompt(text) for text in TEXTS]
ANSWERED = [[*prompt, {"role": "assistant", "content": "Here."}] for prompt in PROMPTS]
SHAREGPT = [
    {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Here."}]}
    for text in TEXTS
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "chat.jsonl": jsonl({"messages": prompt} for prompt in ANSWERED),
    "batch.jsonl": jsonl({"custom_id": "x", "body": {"messages": prompt}} for prompt in PROMPTS),
    "responses.jsonl": jsonl({"url": "/v1/responses", "body": {"input": text}} for text in TEXTS),
    "completions.JSONL": jsonl({"Prompt": text} for text in TEXTS),
    "sharegpt.json": json.dumps(SHAREGPT, indent=2),
    "sharegpt-without-suffix": jsonl(SHAREGPT).replace("human", "Human"),
    "lines.txt": "\n".join(TEXTS),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name)

    return read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_every_format_gives_the_same_prompts_however_it_was_saved(read, name, encoding, newline):
    assert read(name, FILES[name].replace("\n", newline).encode(encoding)).prompts == PROMPTS


def test_a_batch_for_the_responses_api_is_sent_as_chat(read):
    image = "data:image/png;base64,AAAA"
    parts = [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": image}]
    call = {"name": "locate", "arguments": "{}"}
    items = [
        {"type": "message", "role": "user", "content": parts},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "Lima"},
    ]
    body = {"model": "m", "instructions": "Be brief.", "input": items}
    row = {"custom_id": "1", "method": "POST", "url": "/v1/responses", "body": body}
    chat_parts = [
        {"type": "text", "text": "Where?"},
        {"type": "image_url", "image_url": {"url": image}},
    ]
    assert read("batch.jsonl", jsonl([row])).prompts[0] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": chat_parts},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "Lima"},
    ]


def test_lines_that_open_with_a_bracket_are_still_lines(read):
    assert read("p.txt", "[INST] Hello\n").prompts == [user_prompt("[INST] Hello")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ("Just a sentence", "not valid JSON"),
        ('{"answer": "hi"}', 'no "messages"'),
        ('{"messages": "hi"}', "not a list"),
        ('{"messages": []}', "no user message"),
        ('{"messages": [{"role": "user", "content": 3}]}', "not text"),
        ('{"messages": [{"role": "robot", "content": "hi"}]}', "not a role"),
        ('{"body": {"input": [{"type": "item_reference"}]}}', "cannot be sent in a chat request"),
        ("7", "not a JSON object"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(UsageError, match=f"line 3: .*{cause}"):
        read("p.jsonl", f'{{"prompt": "a"}}\r\n\r\n{row}\r\n{{"prompt": "b"}}\r\n')


def test_a_bad_row_in_an_array_is_named_by_its_line(read):
    with pytest.raises(UsageError, match="line 5: "):
        read("p.json", '[\n  {\n    "prompt": "a"\n  },\n  {"conversations": 1}\n]')


def test_conversations_without_a_human_are_skipped_and_counted(read):
    result = read("p.jsonl", jsonl([SHAREGPT[0], {"conversations": []}, SHAREGPT[1]]))
    assert result.prompts == PROMPTS
    assert (result.source.skipped, result.source.first_skipped) == (1, "line 2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n\n", "no prompts"),
        ("[]", "no prompts"),
        ('[{"prompt": "a"},', "never closes"),
        (b"fine\ncaf\xe9", "line 2: not UTF-8"),
        (b"PK\x03\x04\x00\x00", "cut short or damaged"),
    ],
)
def test_unusable_files_are_refused(read, content, cause):
    with pytest.raises(UsageError, match=cause):
        read("prompts", content)


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_DATASET_BYTES", 4)
    with pytest.raises(UsageError, match="is over"):
        read("p.txt", "12345")


def test_the_built_in_prompts_are_distinct():
    prompts = read_dataset(None).prompts
    assert len({str(prompt) for prompt in prompts}) == len(prompts) > 1
