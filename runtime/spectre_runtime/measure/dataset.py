"""Prompts from a file: OpenAI-style JSONL, ShareGPT JSON or plain lines."""

import json
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import msgspec

from spectre_runtime.encoding import text_encoding
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.rows import BadRow, Prompt, prompt_from_row, user_prompt

MAX_DATASET_BYTES = 2**30

_OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{|"|\]\s*$))')
_BETWEEN_ROWS = re.compile(r"[\s,]*")


class Dataset(msgspec.Struct, frozen=True):
    name: str
    prompts: list[Prompt]
    skipped_lines: list[int] = []  # of ShareGPT conversations in which no human speaks


def builtin_dataset() -> Dataset:
    text = resources.files(__package__).joinpath("prompts.jsonl").read_text(encoding="utf-8")
    return _parse_json("built-in", text)


def read_dataset(path: Path | None) -> Dataset:
    """The file's prompts in order, or the built-in ones. One bad row refuses the whole file."""
    if path is None:
        return builtin_dataset()
    text = _read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _OPENS_AS_JSON.match(text):
        dataset = _parse_json(str(path), text)
    else:
        lines = (line.strip() for line in text.split("\n"))
        dataset = Dataset(str(path), [user_prompt(line) for line in lines if line])
    if not dataset.prompts:
        raise UsageError(f"{path} holds no prompts. Add some, or leave out --dataset.")
    return dataset


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size to check beforehand, so the read is bounded as well.
            too_large = path.stat().st_size > MAX_DATASET_BYTES
            data = b"" if too_large else file.read(MAX_DATASET_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Check --dataset.") from None
    if too_large or len(data) > MAX_DATASET_BYTES:
        raise UsageError(f"{path} is over {MAX_DATASET_BYTES // 2**20} MiB. Use a part of it.")
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save it as UTF-8 JSONL, JSON or lines.")
    return text


def _parse_json(name: str, text: str) -> Dataset:
    prompts, skipped_lines = [], []
    for line, row in _json_rows(name, text):
        try:
            prompt = prompt_from_row(row)
        except BadRow as error:
            raise UsageError(f"{name}, line {line}: {error}. Fix or remove the row.") from None
        if prompt is None:
            skipped_lines.append(line)
        else:
            prompts.append(prompt)
    return Dataset(name, prompts, skipped_lines)


def _json_rows(name: str, text: str) -> Iterator[tuple[int, object]]:
    """Each row with the line it starts on, from one array or from values one after another."""
    decoder = json.JSONDecoder()
    start, end = _next_row(text, 0), len(text.rstrip())
    in_array = text.startswith("[", start)
    if in_array:
        start = _next_row(text, start + 1)
    line, counted = 1, 0
    while start < end:
        line, counted = line + text.count("\n", counted, start), start
        if in_array and start == end - 1 and text[start] == "]":
            return
        try:
            row, row_end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{name}, line {line}: the row is not valid JSON ({error}). Fix or remove it."
            ) from None
        yield line, row
        start = _next_row(text, row_end)
    if in_array:
        raise UsageError(f"{name}, line {line}: the list never closes. Is the file cut short?")


def _next_row(text: str, position: int) -> int:
    gap = _BETWEEN_ROWS.match(text, position)
    return gap.end() if gap else position
