"""Prompts from a file, or from the sets that come with the package."""

import heapq
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.datasets.columns import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    QUESTION_COLUMNS,
    column_key,
)
from spectre_runtime.measure.datasets.data_file import DataFile, open_data
from spectre_runtime.measure.datasets.rows import (
    BadRow,
    Conversation,
    NoPromptColumn,
    Prompt,
    conversation_from_row,
    text_columns,
)
from spectre_runtime.measure.datasets.trace import is_trace

MAX_DATASET_BYTES = 2**30  # of the prompts that are kept; the file may be larger
MAX_SKIPPED_LINES = 100_000
NAMED_DATASETS = ("mixed", "edits")

_WELL_KNOWN = {"body", *PROMPT_COLUMNS, *QUESTION_COLUMNS}
_FOLDER = Path(__file__).parent


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of a file's rows and columns to use."""

    limit: int | None = None  # the most prompts to keep
    shuffle_seed: int | None = None  # None keeps the first prompts, in order
    prompt_column: str | None = None
    category_column: str | None = None


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """What the whole file held."""

    format: str
    prompts: int
    skipped: int
    first_skipped: str | None  # such as "line 7"
    columns: list[str]  # that held prompts


class Dataset(msgspec.Struct, frozen=True):
    name: str
    prompts: list[Prompt]
    skipped_lines: list[int] = []  # of rows with nothing to send
    follow_ups: list[tuple[str, ...]] = []  # for each prompt, as are the categories; or empty
    categories: list[str | None] = []
    source: Source | None = None

    def conversation(self, number: int) -> Conversation:
        """Past the last one, they start again."""
        index = number % len(self.prompts)
        return Conversation(
            self.prompts[index],
            self.follow_ups[index] if self.follow_ups else (),
            self.categories[index] if self.categories else None,
        )


def builtin_dataset() -> Dataset:
    return read_dataset(None)


def read_dataset(path: Path | None, selection: Selection | None = None) -> Dataset:
    """The prompts of a file or a named set, or the built-in ones. One bad row refuses the file."""
    selection = selection or Selection()
    name, path = locate_dataset(path)
    with open_data(path, selection.prompt_column) as file:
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
    if str(path) in NAMED_DATASETS and not path.is_file():
        return str(path), _FOLDER / f"{path}.jsonl"
    return str(path), path


def dataset_from(file: DataFile, name: str, selection: Selection) -> Dataset:
    """Checks every row, and holds only the prompts that it keeps."""
    scan = _Scan(file, selection)
    conversations = scan.conversations()
    if selection.shuffle_seed is None:
        kept = list(islice(conversations, selection.limit))
        for _ in conversations:
            pass
    else:
        # The rows with the smallest random keys, so that a larger sample extends a smaller one.
        draw = random.Random(selection.shuffle_seed).random
        if selection.limit is None:
            kept = sorted(conversations, key=lambda _: draw())
        else:
            kept = heapq.nsmallest(selection.limit, conversations, key=lambda _: draw())
    if not kept:
        raise UsageError(f"{name} holds no prompts. Add some, or leave out --dataset.")
    return Dataset(
        name,
        [conversation.prompt for conversation in kept],
        scan.skipped_lines,
        [conversation.follow_ups for conversation in kept],
        _in_one_spelling([conversation.category for conversation in kept]),
        Source(
            format=file.format,
            prompts=scan.columns.total(),
            skipped=scan.skipped,
            first_skipped=file.place(scan.skipped_lines[0]) if scan.skipped else None,
            columns=[column for column in scan.columns if column],
        ),
    )


class _Scan:
    """One pass over a file, with counts of what it met."""

    def __init__(self, file: DataFile, selection: Selection) -> None:
        self._file, self._selection = file, selection
        self.columns: Counter[str | None] = Counter()
        self.skipped = 0
        self.skipped_lines: list[int] = []

    def conversations(self) -> Iterator[Conversation]:
        column, held_bytes = self._prompt_column(), 0
        for number, row in self._file.rows:
            conversation = self._convert(number, row, column)
            if conversation is None:
                self.skipped += 1
                if self.skipped <= MAX_SKIPPED_LINES:
                    self.skipped_lines.append(number)
                continue
            self.columns[conversation.column] += 1
            # For a shuffled sample, as many first rows stand in for those that will be kept.
            if self._selection.limit is None or self.columns.total() <= self._selection.limit:
                held_bytes += _size(conversation)
            if held_bytes > MAX_DATASET_BYTES:
                raise UsageError(
                    f"The text of the prompts to keep from {self._file.name} is over "
                    f"{MAX_DATASET_BYTES // 2**20} MiB. Use fewer."
                )
            yield conversation

    def _convert(self, number: int, row: object, column: str | None) -> Conversation | None:
        try:
            return conversation_from_row(row, column, self._selection.category_column)
        except BadRow as error:
            unclear = isinstance(error, NoPromptColumn) and not self.columns and text_columns(row)
            remedy = "Name one with --prompt-column" if unclear else "Fix or remove the row"
            place = self._file.place(number)
            raise UsageError(f"{self._file.name}, {place}: {error}. {remedy}.") from None

    def _prompt_column(self) -> str | None:
        """The one given, or the only one with text. None leaves it to each row's column names."""
        row, selection = self._file.first_row, self._selection
        names = list(row) if isinstance(row, dict) else []
        for option, given in (
            ("--prompt-column", selection.prompt_column),
            ("--category-column", selection.category_column),
        ):
            if given and row is not None and column_key(given) not in map(column_key, names):
                listed = ", ".join(f'"{name:.40}"' for name in names[:40]) or "none"
                raise UsageError(
                    f'{self._file.name} has no column "{given}". Its columns: {listed}. '
                    f"Check {option}."
                )
        if selection.prompt_column or not names:
            return selection.prompt_column or None
        if not _WELL_KNOWN.isdisjoint(map(column_key, names)):
            return None
        candidates = [name for name in text_columns(row) if column_key(name) not in ANSWER_COLUMNS]
        return candidates[0] if len(candidates) == 1 else None


def _in_one_spelling(categories: list[str | None]) -> list[str | None]:
    first: dict[str, str] = {}
    return [name and first.setdefault(name.casefold(), name) for name in categories]


def _size(conversation: Conversation) -> int:
    contents = (str(message.get("content")) for message in conversation.prompt)
    return sum(map(len, contents)) + sum(map(len, conversation.follow_ups))
