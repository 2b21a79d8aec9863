"""Rows with the columns of well-known datasets, in every container. The text is our own."""

import csv
import gzip
import io
import json
import os
from pathlib import Path

import pyarrow.parquet
import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.dataset import RowSelection, read_dataset
from spectre_runtime.measure.datasets import data_file
from spectre_runtime.measure.datasets.rows import Conversation, user_prompt

CODE = '\n\ndef halve(n):\n    """Half of n; say "0" for 1."""\n'
SHAPES = {
    "MT-Bench and Spec-Bench": (
        [
            {"question_id": 1, "category": "writing", "turns": ["Describe a café.", "Shorter."]},
            {"question_id": 2, "category": "qa", "turns": ["Where is Lima?"], "reference": ["-"]},
        ],
        [
            Conversation(user_prompt("Describe a café."), ("Shorter.",), "writing"),
            Conversation(user_prompt("Where is Lima?"), (), "qa"),
        ],
    ),
    "GSM8K": (
        [{"question": "Of 9 figs, 4 fall. How many stay?", "answer": "It is 9-4.\n#### 5"}],
        [Conversation(user_prompt("Of 9 figs, 4 fall. How many stay?"))],
    ),
    "HumanEval": (
        [{"task_id": "T/0", "prompt": CODE, "entry_point": "halve", "test": "assert halve(2)"}],
        [Conversation(user_prompt(CODE))],
    ),
    "Alpaca": (
        [
            {"instruction": "Sort these.", "input": "b, a", "output": "a, b", "text": "Below..."},
            {"instruction": "Name a tree.", "input": "", "output": "Oak", "text": "Below..."},
        ],
        [
            Conversation(user_prompt("Sort these.\n\nb, a")),
            Conversation(user_prompt("Name a tree.")),
        ],
    ),
    "ShareGPT": (
        [
            {"id": "a", "conversations": [{"from": "gpt", "value": "As I was saying"}]},
            {"id": "b", "conversations": [{"from": "human", "value": "Hi"}] * 2},
        ],
        [Conversation(user_prompt("Hi"))],
    ),
    "a text corpus": (
        [{"id": 1, "text": " "}, {"id": 2, "text": "Once, in May"}],
        [Conversation(user_prompt("Once, in May"))],
    ),
    "chat logs": (
        [{"messages": [{"role": "user", "content": "Hi", "name": "n"}, *user_prompt("Well?")]}],
        [Conversation([{"role": "user", "content": "Hi", "name": "n"}, *user_prompt("Well?")])],
    ),
}


def table(rows, separator):
    text = io.StringIO()
    writer = csv.DictWriter(text, {key: 0 for row in rows for key in row}, delimiter=separator)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return text.getvalue().encode()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


CONTAINERS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False).encode(),
    "csv": lambda rows: table(rows, ","),
    "tsv": lambda rows: table(rows, "\t"),
    "parquet": parquet,
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **selection):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name, RowSelection(**selection))

    return read


def texts(dataset):
    return [prompt[-1]["content"] for prompt in dataset.prompts]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_prompts_in_each_container(read, shape, container):
    rows, expected = SHAPES[shape]
    data = CONTAINERS[container](rows)
    for dataset in (read(f"d.{container}", data), read(f"d.{container}.GZ", gzip.compress(data))):
        assert [each._replace(column=None) for each in dataset.conversations] == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", 'id,prompt\n1,"Fix:\nteh"\n2,"Hi, you"\n'),
        ("d.txt", 'id,prompt\n1,"Fix:\nteh"\n2,"Hi, you"\n'),
        ("d.CSV", '\ufeffsep=;\r\nID; Prompt ;\r\n1;"Fix:\r\nteh";\r\n;;\r\n2;Hi, you;\r\n'),
        ("d.csv", 'Our prompts, May\nOwner,ops\n\nid, prompt\n1, "Fix:\nteh"\n2, "Hi, you"'),
        ("d.csv", 'id,prompt\n1,"Fix:\nteh"\nid,prompt\n2,"Hi, you"\n'.encode("utf-16")),
        ("d.csv", '```csv\nprompt\n"Fix:\nteh"\nHi, you\n```\n'),
        ("d.csv", '"Fix:\nteh"\n"Hi, you"\n'),
        ("d.csv", 'row_id,utterance,answer\nq1,"Fix:\nteh",the\nq2,"Hi, you",Hello\n'),
        ("d.csv", 'id, utterance, output_len\n1, "Fix:\nteh", 5\n2, "Hi, you", 9\n'),
    ],
)
def test_a_table_is_read_as_people_save_it(read, name, content):
    assert texts(read(name, content)) == ["Fix:\nteh", "Hi, you"]


@pytest.mark.parametrize("name", ["p.txt", "p.csv"])
@pytest.mark.parametrize(
    "lines", [["Hi, you", "Well, then"], ['"Hi" in French?', "Name a river, please, now."]]
)
def test_lines_with_commas_are_still_lines(read, name, lines):
    assert texts(read(name, "\n".join(lines))) == lines


def test_a_list_of_prompts_is_turns_and_a_cell_that_looks_like_one_is_text(read):
    rows = [{"prompt_id": 1, "prompt": ["Halve 8.", "Again."]}]  # as MT-Bench is on the hub
    assert read("d.parquet", parquet(rows)).conversations[0].follow_ups == ("Again.",)
    assert texts(read("d.csv", table(rows, ","))) == ['["Halve 8.", "Again."]']


def test_a_quote_in_an_unquoted_tsv_is_text(read):
    assert texts(read("d.tsv", 'id\tprompt\n1\t"Hi" in French?\n')) == ['"Hi" in French?']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", "id,title,story\n1,Rain,It fell\n", '"title", "story". Name one with --prompt-c'),
        ("d.jsonl", '{"question": "Why?", "text": "So."}', '"question", "text". Name one with'),
        ("d.jsonl", '{"answer": "So."}\n{"question": "Why?", "answer": "So."}', "line 1: .* no"),
        ("d.csv", "id,type,story\nq1,question,Why now?\nq2,bug,It fell\n", '"type", "story". Name'),
        ("d.csv", "1,What is rain?\n2,What is snow?\n", "line 1: the table has no header"),
        ("d.csv", "utterance\nWhat is rain?\n", "may be a header or a prompt"),
        ("d.csv", 'id,prompt\n1,"a\nb"\n2,Hi, you\n', "line 4: the row has 3 cells"),
        ("d.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n', "line 3: the row's quotes"),
        ("d.csv", "prompt,Prompt\na,b\n", 'two columns are called "prompt"'),
        ("d.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,5\n", "is a trace"),
        ("d.jsonl", '{"turns": ["Hi", ""]}', 'a turn in "turns" is empty'),
        ("d.gz", gzip.compress(b"Hi\n" * 99)[:-9], "cut short"),
        ("d.parquet", parquet([{"prompt": "a"}])[:-9], "not a whole Parquet file"),
        ("d.parquet", parquet([{"prompt": "a"}, {"prompt": None}]), "row 2: the row has no"),
        ("d.parquet", "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_damaged_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_flags_name_the_columns(read):
    content = "title,story,Topic\nRain,It fell,Weather\nSnow,It lay,WEATHER\n"
    dataset = read("d.csv", content, prompt_column="Story", category_column="topic")
    assert texts(dataset) == ["It fell", "It lay"]
    assert [each.category for each in dataset.conversations] == ["Weather"] * 2
    with pytest.raises(UsageError, match=r'no column "tale". Its columns: "title", "story"'):
        read("d.csv", content, prompt_column="tale")


def test_a_prompt_column_is_sent_as_it_is_whatever_stands_beside_it(read):
    row = {"prompt": "a", "turns": ["b"], "context": "c", "system": "d", "input_length": 3}
    assert read("d.jsonl", json.dumps(row)).conversations[0][:2] == (user_prompt("a"), ())


def test_a_sample_is_the_first_rows_or_a_seeded_draw_from_all(read):
    content = "\n".join(map(str, range(1000)))
    first = read("p.txt", content, limit=3)
    assert (texts(first), first.source.prompts) == (["0", "1", "2"], 1000)
    drawn = texts(read("p.txt", content, limit=200, shuffle_seed=1))
    assert len(set(drawn)) == 200
    assert sum(map(int, drawn)) / 200 == pytest.approx(500, abs=60)
    assert texts(read("p.txt", content, limit=5, shuffle_seed=1)) == drawn[:5]
    assert texts(read("p.txt", content, limit=5, shuffle_seed=2)) != drawn[:5]


@pytest.mark.parametrize("chunk_chars", range(4, 20))
def test_a_row_may_be_split_between_chunks_anywhere(read, monkeypatch, chunk_chars):
    monkeypatch.setattr(data_file, "CHUNK_CHARS", chunk_chars)
    row = '{"n": -1.5e+10, "x": [null, -Infinity], "prompt": "é\\ud83d\\ude00 \\"a long line\\""}'
    assert texts(read("d.json", f"[{row},\r\n{row}\r\n]")) == ['é😀 "a long line"'] * 2
    with pytest.raises(UsageError, match="line 3: the row is not valid JSON"):
        read("d.json", f"[{row},\r\n{row},\r\n{row[:-1]}]")


@pytest.mark.parametrize("name", ["d.txt", "d.jsonl"])
def test_an_endless_row_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(data_file, "CHUNK_CHARS", 16)
    monkeypatch.setattr(data_file, "MAX_ROW_CHARS", 50)
    with pytest.raises(UsageError, match="line 2: the row is over 50 characters"):
        read(name, '"a"\n"' + "b" * 200)


def test_a_pipe_can_be_read():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b"id,prompt\n1,Hi\n"))
    os.close(writing)
    assert texts(read_dataset(Path(f"/dev/fd/{reading}"))) == ["Hi"]
    os.close(reading)


def test_a_named_set_gives_way_to_a_file_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixed = read_dataset(Path("mixed"))
    assert len(mixed.prompts) == 24
    assert {each.category for each in mixed.conversations} == {"math", "code", "chat"}
    assert len(read_dataset(Path("edits")).prompts) == 6
    assert [len(text) > 5000 for text in texts(read_dataset(Path("long")))] == [True] * 8
    Path("mixed").write_text("Mine")
    assert texts(read_dataset(Path("mixed"))) == ["Mine"]
