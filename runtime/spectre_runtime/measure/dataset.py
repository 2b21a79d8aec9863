"""Prompts from a file, or from the sets that come with the package."""

import heapq
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.datasets import longbench
from spectre_runtime.measure.datasets.columns import ANSWER_COLUMNS, REQUEST_COLUMNS, column_key
from spectre_runtime.measure.datasets.data_file import DataFile, open_data
from spectre_runtime.measure.datasets.rows import (
    Conversation,
    Prompt,
    conversation_from_row,
    text_columns,
    user_prompt,
)
from spectre_runtime.measure.datasets.trace import is_trace
from spectre_runtime.measure.load import MAX_REQUESTS

MAX_DATASET_BYTES = 2**30  # of the prompts that are kept; the file may be larger
NAMED_DATASETS = ("mixed", "edits", "long")

_FOLDER = Path(__file__).with_name("datasets")


@dataclass(frozen=True)
class RowSelection:
    """Which of a file's rows and columns to use."""

    limit: int = MAX_REQUESTS  # the most prompts to keep
    shuffle_seed: int | None = None  # None keeps the first prompts, in order
    prompt_column: str | None = None
    category_column: str | None = None


class FileSummary(msgspec.Struct):
    """What the whole file held."""

    format: str
    prompts: int = 0
    skipped: int = 0  # rows with nothing to send
    first_skipped: str | None = None  # such as "line 7"
    columns: list[str] = []  # that held prompts


@dataclass(frozen=True)
class Dataset:
    name: str
    conversations: list[Conversation]
    source: FileSummary

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [conversation.prompt for conversation in self.conversations]

    def take(self, numbers: range) -> list[Conversation]:
        """Past the last one, they start again."""
        return [self.conversations[number % len(self.conversations)] for number in numbers]

    def fitted(self, room: int, count_tokens: Callable[[str], int]) -> "Dataset":
        """With the prompts that may be cut no longer than `room` tokens."""

        def fit(each: Conversation) -> Conversation:
            text = longbench.fitted(each.prompt[0]["content"], room, count_tokens)
            return each._replace(prompt=user_prompt(text))

        return replace(
            self, conversations=[fit(c) if c.may_be_cut else c for c in self.conversations]
        )


def builtin_dataset() -> Dataset:
    return read_dataset(None)


def read_dataset(path: Path | None, selection: RowSelection | None = None) -> Dataset:
    """The prompts of a file or a named set, or the built-in ones. One bad row refuses the file."""
    selection = selection or RowSelection()
    name, path = locate_dataset(path)
    with open_data(path, "--dataset", selection.prompt_column) as file:
        if selection.prompt_column is None and is_trace(file):
            raise UsageError(
                f"{name} is a trace of times and lengths, and holds no prompts. "
                "Replay it with `spectre bench --trace`."
            )
        return dataset_from(file, name, selection)


def locate_dataset(path: Path | None) -> tuple[str, Path]:
    """Its name and its file. A user's file wins over a named set."""
    if path is None:
        return "built-in", _FOLDER / "prompts.jsonl"
    is_named = str(path) in NAMED_DATASETS and not path.is_file()
    return str(path), _FOLDER / f"{path}.jsonl" if is_named else path


def dataset_from(file: DataFile, name: str, selection: RowSelection) -> Dataset:
    """Checks every row, and holds only the prompts that it keeps."""
    summary, seed = FileSummary(file.format), selection.shuffle_seed
    # The rows with the smallest keys, so that a larger sample extends a smaller one. Equal keys
    # keep the file's order.
    draw = float if seed is None else random.Random(seed).random
    kept = heapq.nsmallest(selection.limit, _scan(file, selection, summary), key=lambda _: draw())
    if not kept:
        raise UsageError(f"{name} holds no prompts. Add some, or leave out --dataset.")
    spellings: dict[str, str] = {}  # the first one of each category
    for number, each in enumerate(kept):
        if each.category:
            category = spellings.setdefault(each.category.casefold(), each.category)
            kept[number] = each._replace(category=category)
    return Dataset(name, kept, summary)


def _scan(file: DataFile, selection: RowSelection, summary: FileSummary) -> Iterator[Conversation]:
    """Every conversation of the file, counted in `summary`."""
    file.require_column(selection.prompt_column, "--prompt-column")
    file.require_column(selection.category_column, "--category-column")
    column, held_bytes = selection.prompt_column or _only_text_column(file), 0
    for row in file:
        conversation = conversation_from_row(row, column, selection.category_column)
        if conversation is None:
            summary.skipped += 1
            summary.first_skipped = summary.first_skipped or file.place
            continue
        summary.prompts += 1
        if conversation.column and conversation.column not in summary.columns:
            summary.columns.append(conversation.column)
        # For a shuffled sample, as many first rows stand in for those that will be kept.
        if summary.prompts <= selection.limit:
            contents = (str(message.get("content")) for message in conversation.prompt)
            held_bytes += sum(map(len, [*contents, *conversation.follow_ups]))
        if held_bytes > MAX_DATASET_BYTES:
            raise UsageError(
                f"The text of the prompts to keep from {file.name} is over "
                f"{MAX_DATASET_BYTES // 2**20} MiB. Use fewer."
            )
        yield conversation


def _only_text_column(file: DataFile) -> str | None:
    """For a file in which no column has a well-known name."""
    if longbench.is_version_1(file.columns):
        return None
    names = [n for n in text_columns(file.first_row) if column_key(n) not in ANSWER_COLUMNS]
    return names[0] if len(names) == 1 and REQUEST_COLUMNS.isdisjoint(file.columns) else None
