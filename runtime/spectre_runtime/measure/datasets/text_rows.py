"""A text file's lines or JSON values, one at a time, so that memory does not grow with the file."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator

from spectre_runtime.encoding import text_encoding

MAX_ROW_CHARS = 64 * 2**20
CHUNK_BYTES = 2**20

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_LONGEST_JSON_TOKEN = len("\\ud83d\\ude00")


class BadLine(ValueError):
    """What is wrong at a line of a file, and the remedy."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def text_chunks(file: io.BufferedIOBase) -> Iterator[str]:
    """The file's text in pieces, with every kind of line ending as a newline."""
    data, line = file.read(CHUNK_BYTES), 1
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(text_encoding(data))(), translate=True
    )
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise BadLine(line, "not UTF-8 text. Save the file as UTF-8.") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise BadLine(line, "a NUL byte, so this is not a text file. Save it as UTF-8.")
        yield text
        if not data:
            return
        data, line = file.read(CHUNK_BYTES), line + text.count("\n")


def text_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines with their newline, which the csv module needs inside a quoted cell."""
    rest, count = "", 0
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        count += len(lines)
        yield from (f"{line}\n" for line in lines)
        if len(rest) > MAX_ROW_CHARS:
            raise _too_long(count + 1)
    if rest:
        yield rest


def json_rows(chunks: Iterable[str]) -> Iterator[tuple[int, object]]:
    """Each row with the line it starts on, from one array or from values one after another."""
    window = _JsonWindow(iter(chunks))
    in_array = window.next_char() == "["
    if in_array:
        window.advance(window.position + 1)
    while char := window.next_char():
        if in_array and char == "]":
            window.advance(window.position + 1)
            if window.next_char():
                raise BadLine(window.line, "text follows the end of the list. Remove it.")
            return
        yield window.line, window.take_value()
    if in_array:
        raise BadLine(window.line, "the list never closes. Is the file cut short?")


class _JsonWindow:
    """The unread part of the text, refilled when a value runs past its end.

    The json module rather than a streaming parser, which would give no line numbers and refuse
    the NaN values that Python writes.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._decoder = chunks, "", json.JSONDecoder()
        self.position, self.line = 0, 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def next_char(self) -> str:
        """Skip to the next row. Empty at the end of the file."""
        while True:
            if gap := _BETWEEN_ROWS.match(self._text, self.position):
                self.advance(gap.end())
            if self.position < len(self._text) or not self._refill():
                return self._text[self.position : self.position + 1]

    def take_value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                at_the_end = error.pos >= len(self._text) - _LONGEST_JSON_TOKEN
                if (at_the_end or error.msg.startswith("Unterminated")) and self._refill():
                    continue
                raise self._invalid(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error)) from None
            self.advance(end)
            return value

    def _refill(self) -> bool:
        unread = self._text[self.position :]
        if len(unread) > MAX_ROW_CHARS:
            raise _too_long(self.line)
        # Doubling keeps a long row from being parsed again for every chunk.
        wanted, more = min(len(unread), MAX_ROW_CHARS - len(unread)), ""
        for chunk in self._chunks:
            more += chunk
            if len(more) > wanted:
                break
        self._text, self.position = unread + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> BadLine:
        return BadLine(self.line, f"the row is not valid JSON ({cause}). Fix or remove it.")


def _too_long(line: int) -> BadLine:
    return BadLine(line, f"the row is over {MAX_ROW_CHARS:,} characters. Shorten or remove it.")
