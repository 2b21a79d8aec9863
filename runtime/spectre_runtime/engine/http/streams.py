"""Cuts runs of tokens apart for the code that reads a stream, which expects one token a chunk.

Given several, many tool-call and reasoning parsers drop the text that arrives with a tag, and the
Ollama routes drop the last chunk's. This runs in the HTTP process, so no round waits for it.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from fastapi import Request
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import (
    _INCREMENTAL_STREAMING_META_INFO_KEYS,
    TokenizerManager,
)
from transformers import PreTrainedTokenizerBase

from spectre_runtime.engine.seams import Hooks, Seam

Chunk = dict[str, Any]  # SGLang's: `text`, `output_ids` and `meta_info`

_UNPARSED_ROUTES = ("/generate", "/v1/completions")
_MAX_CACHED_TOKENS = 1 << 16

# Tokens that may stay in one chunk, since each chunk costs this process time.
ANY_TEXT = re.compile(r".*", re.DOTALL)
PROSE = re.compile(r"[\w ,.']+")  # no reasoning tag begins or ends inside it


def _split_stream(
    original: Callable[..., AsyncIterator[Chunk]],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None = None,
) -> AsyncIterator[Chunk]:
    chunks = original(manager, obj, request)
    is_unparsed = request is not None and request.scope["path"] in _UNPARSED_ROUTES
    if is_unparsed or not (getattr(obj, "stream", False) and manager.tokenizer):
        return chunks
    return _split(chunks, manager, obj, request)


async def _split(
    chunks: AsyncIterator[Chunk],
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None,
) -> AsyncIterator[Chunk]:
    skips_special = obj.sampling_params.get("skip_special_tokens") is not False
    splitter = StreamSplitter(
        partial(token_text, manager.tokenizer, skips_special),
        manager.incremental_streaming_output,
        await _joinable(manager, request),
    )
    async for chunk in chunks:
        for piece in splitter.split(chunk):
            yield piece


async def _joinable(manager: TokenizerManager, request: Request | None) -> re.Pattern[str] | None:
    tool_parser = FunctionCallParser.ToolCallParserEnum.get(
        manager.config_value("tool_call_parser")
    )
    if not (tool_parser or manager.config_value("reasoning_parser")):
        return ANY_TEXT
    if request is None or (tool_parser and tool_parser.parses_without_tools()):
        return None
    # Each API has its own places for tools, and all of them have this word in the key.
    return None if b'tools"' in await request.body() else PROSE


@lru_cache(_MAX_CACHED_TOKENS)
def token_text(tokenizer: PreTrainedTokenizerBase, skips_special: bool, token: int) -> str:
    """Without the bytes of a character that the token holds only in part."""
    return tokenizer.decode([token], skip_special_tokens=skips_special).strip("\ufffd")


class StreamSplitter:
    """For one stream. `incremental`: a chunk holds only what is new, not the whole answer."""

    def __init__(
        self, text_of: Callable[[int], str], incremental: bool, joinable: re.Pattern[str] | None
    ) -> None:
        self._text_of = text_of
        self._incremental = incremental
        self._joinable = joinable
        self._sent_tokens = self._sent_characters = 0

    def split(self, chunk: Chunk) -> list[Chunk]:
        text, tokens = chunk["text"], chunk["output_ids"]
        first_token, first_character = self._sent_tokens, self._sent_characters
        if not self._incremental:
            self._sent_tokens, self._sent_characters = len(tokens), len(text)
        is_last = chunk["meta_info"]["finish_reason"] is not None
        cuts = list(self._cuts(tokens, first_token, text, first_character, is_last))
        if not cuts:
            return [chunk]
        starts = [(0, 0), *cuts] if self._incremental else [(0, 0)] * (len(cuts) + 1)
        pieces = []
        for (token, character), (token_end, character_end) in zip(starts, cuts, strict=False):
            meta = _earlier_meta(chunk["meta_info"], len(tokens) - token_end)
            pieces.append(self._piece(chunk, meta, tokens, token, token_end))
            pieces[-1]["text"] = text[character:character_end]
        token, character = starts[-1]
        last = self._piece(chunk, chunk["meta_info"], tokens, token, len(tokens))
        return [*pieces, last | {"text": text[character:]}]

    def _cuts(
        self, tokens: Sequence[int], first: int, text: str, cursor: int, is_last: bool
    ) -> Iterator[tuple[int, int]]:
        """The token and the character at which each piece after the first begins."""
        follows_joinable = follows_partial = False
        for index in range(first, len(tokens)):
            own = self._text_of(tokens[index])
            found = text.find(own, cursor) if own else -1
            ends_answer = is_last and index == len(tokens) - 1
            joins = bool(self._joinable and self._joinable.fullmatch(own)) and not ends_answer
            # Text that no token spells out by itself belongs to the tokens that it spans. SGLang
            # holds a broken character back until the next token, and the word before it too.
            earlier = text[cursor : max(cursor, found)].rstrip("\ufffd")
            if index > first and not (joins and follows_joinable):
                is_spanned = follows_partial or not earlier.startswith(" ")
                yield index, cursor + len(earlier) * is_spanned
            elif index == first and earlier.strip() and not joins:
                yield index, cursor + len(earlier)
            follows_joinable, follows_partial = joins, found < 0
            if found >= 0:
                cursor = found + len(own)

    def _piece(
        self, chunk: Chunk, meta: dict[str, Any], tokens: list[int], start: int, end: int
    ) -> Chunk:
        if self._incremental:
            per_token = [key for key in _INCREMENTAL_STREAMING_META_INFO_KEYS if meta.get(key)]
            meta = meta | {key: meta[key][start:end] for key in per_token}
        return chunk | {"output_ids": tokens[start:end], "meta_info": meta}


def _earlier_meta(meta: dict[str, Any], tokens: int) -> dict[str, Any]:
    """What `meta_info` would have said that many tokens earlier."""
    earlier = meta | {"finish_reason": None}
    for count in ("completion_tokens", "output_token_logprobs_length"):
        if count in meta:
            earlier[count] = max(0, meta[count] - tokens)
    if "reasoning_tokens" in meta:
        earlier["reasoning_tokens"] = min(
            meta["reasoning_tokens"], meta["completion_tokens"] - tokens
        )
    return earlier


HOOKS: Hooks = {Seam.RESPONSE_STREAM: _split_stream}
