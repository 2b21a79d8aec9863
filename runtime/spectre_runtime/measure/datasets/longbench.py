"""LongBench's rows, which hold a document and a question but no instruction."""

from collections.abc import Callable, Collection

CHOICE_COLUMNS = {letter: f"choice{letter.lower()}" for letter in "ABCD"}  # of version 2

_SUMMARIZE = "Summarize all of the above in about a page, in the language that it is written in."
_CHOOSE = "Say which choice is right, and explain how the text shows it."
# By version 1's `dataset`. In the other tasks, `input` is a question or is empty.
_INSTRUCTIONS = {
    **dict.fromkeys(("lcc", "repobench-p"), "Write the line that comes next in this code."),
    **dict.fromkeys(
        ("trec", "triviaqa", "samsum", "lsht"), "Finish the last example like the earlier ones."
    ),
    **dict.fromkeys(
        ("passage_retrieval_en", "passage_retrieval_zh"),
        "Which numbered paragraph does that last passage sum up?",
    ),
    "passage_count": "Counting repeats only once, how many paragraphs are there above?",
}


def is_version_1(columns: Collection[str]) -> bool:
    return "context" in columns and ("input" in columns or "answers" in columns)


def is_version_2(columns: Collection[str]) -> bool:
    has_choices = all(name in columns for name in CHOICE_COLUMNS.values())
    return has_choices and ("context" in columns or "subdomain" in columns)


def task_text(context: str, question: str, task: str) -> str:
    task = task.strip().lower().removesuffix("_e")  # as LongBench-E names them
    instruction = _INSTRUCTIONS.get(task, "" if question else _SUMMARIZE)
    return "\n\n".join(filter(None, (context, question, instruction)))


def choice_text(context: str, question: str, choices: dict[str, str]) -> str:
    listed = "\n".join(f"{letter}. {choice}" for letter, choice in choices.items())
    return "\n\n".join((context, question, listed, _CHOOSE))


def fitted(text: str, room: int, count_tokens: Callable[[str], int]) -> str:
    """Without as much of its middle as it takes, which is how LongBench shortens a prompt."""
    keep = min(len(text), 8 * room)  # so that a whole book is never tokenized
    while True:
        kept = text[: keep // 2] + text[len(text) - (keep + 1) // 2 :]
        if len(kept.encode(errors="replace")) <= room or (tokens := count_tokens(kept)) <= room:
            return kept
        keep = int(0.99 * keep * room / tokens)
