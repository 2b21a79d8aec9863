"""Rows with LongBench's columns. The text is our own."""

import json
import zipfile

import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.dataset import read_dataset
from spectre_runtime.measure.datasets.longbench import fitted

TEXT = "The mill closed in May.\nIts wheel was sold."


def task(name, question=""):
    fields = {"answers": ["hidden"], "length": 9, "language": "en", "all_classes": None}
    return {"input": question, "context": TEXT, "dataset": name, "_id": "f3a9", **fields}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def sent(path):
    return [(c.category, c.prompt[0]["content"]) for c in read_dataset(path).conversations]


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize(
    ("name", "question", "ending"),
    [
        ("hotpotqa", "When did it close?", "When did it close?"),
        ("gov_report", "", "written in."),
        ("lcc_e", "", "next in this code."),
        ("passage_count", "", "paragraphs are there above?"),
        ("trec", "Question: Who?\nType:", "like the earlier ones."),
    ],
)
def test_each_task_gets_its_document_its_question_and_what_to_do(tmp_path, name, question, ending):
    (path := tmp_path / f"{name}.jsonl").write_text(lines(task(name, question)))
    ((category, text),) = sent(path)
    assert category == name
    assert text.startswith(f"{TEXT}\n\n{question}") and text.endswith(ending)
    assert "hidden" not in text


def test_version_2_lists_its_choices(tmp_path):
    choices = {"choice_A": "May", "choice_B": "June", "choice_C": "1900", "choice_D": "Never"}
    row = {"_id": "66f", "domain": "Single-Document QA", "length": "short", "question": "When?"}
    row |= choices | {"answer": "A", "context": TEXT}
    (path := tmp_path / "data.json").write_text(json.dumps([row], indent=4))
    ((category, text),) = sent(path)
    assert category == "Single-Document QA"
    assert text.startswith(f"{TEXT}\n\nWhen?\n\nA. May\nB. June\nC. 1900\nD. Never\n\n")
    path.write_text(json.dumps([row | {"sub_domain": "Legal", "context": None}]))
    with pytest.raises(UsageError, match='"context" is empty'):
        sent(path)


def test_the_archive_is_read_whole_and_a_bad_row_is_found_in_it(tmp_path):
    members = {
        "data/qasper.jsonl": lines(task("qasper", "Why?"), task("qasper", "How?")),
        "data/lcc.jsonl": lines(task("lcc")),
        "__MACOSX/data/._lcc.jsonl": "\0",
    }
    path = zipped(tmp_path / "data.zip", members)
    assert [category for category, _ in sent(path)] == ["lcc", "qasper", "qasper"]
    for bad in ("{oops", lines(task("vcsum") | {"context": ""})):
        zipped(path, members | {"data/vcsum.jsonl": lines(task("vcsum")) + bad})
        with pytest.raises(UsageError, match=r"line 2 of data/vcsum\.jsonl"):
            sent(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UsageError, match="cut short"):
        sent(path)
    with pytest.raises(UsageError, match="Save it as CSV"):
        sent(zipped(tmp_path / "prompts.xlsx", {"xl/workbook.xml": "<a/>"}))


def test_a_prompt_that_is_too_long_keeps_its_two_ends():
    def count(text):
        return len(text.split())

    text = f"First {'word ' * 5000}last?"
    assert fitted(text, 5002, count) == text
    cut = fitted(text, 300, count)
    assert 290 <= count(cut) <= 300
    assert cut.startswith("First word") and cut.endswith("word last?")
