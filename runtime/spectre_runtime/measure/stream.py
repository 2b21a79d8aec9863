"""One streamed chat request, timed.

aiohttp, because httpx's pool costs CPU that grows with the number of open streams, and a load
generator on the server's machine takes that CPU from what it measures.
"""

import json
import time
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from spectre_runtime.client import auth_headers
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.endpoint import Endpoint

MAX_EVENT_BYTES = 4 * 2**20
MAX_ANSWER_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Generation:
    max_tokens: int = 128
    temperature: float = 0.0
    ignore_eos: bool = False
    silence_s: float = 600.0  # a request fails when its server sends nothing for this long
    count_live: bool = False  # ask for a token count in every chunk
    cache_salt: str | None = None  # requests with the same one share cached prefixes


@dataclass
class Reply:
    """Filled in as the stream arrives, so a request that is cut off keeps what it had."""

    sent: float = field(default_factory=time.perf_counter)
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    pieces: list[str] = field(default_factory=list)
    token_ids: list[int] | None = None
    prompt_tokens: int | None = None
    counted_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))
    chunk_counts: "array[int]" = field(default_factory=lambda: array("q"))  # tokens so far, if told
    reasoning_pieces: int = 0  # how many of the first pieces are reasoning
    category: str | None = None
    next_turn: "Reply | None" = None  # of the same conversation
    prompt: Prompt | None = None  # kept for later turns, whose prompts hold earlier answers

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def answer(self) -> str:
        """The text without its reasoning, as a chat client sends it back."""
        return "".join(self.pieces[self.reasoning_pieces :])

    @property
    def tokens(self) -> int:
        """The server's count. Chunks stand in when it gives none, though one may hold several."""
        return len(self.pieces) if self.counted_tokens is None else self.counted_tokens

    @property
    def completed(self) -> bool:
        return self.ended is not None and self.error is None


def every_turn(replies: Iterable[Reply]) -> Iterator[Reply]:
    """Each reply, followed by the later ones of its conversation."""
    for first in replies:
        reply: Reply | None = first
        while reply:
            yield reply
            reply = reply.next_turn


def open_session() -> aiohttp.ClientSession:
    # No reuse: a server may close an idle connection just as the next request takes it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, read_bufsize=MAX_EVENT_BYTES // 2)


async def stream_chat(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    prompt: Prompt,
    generation: Generation,
    reply: Reply,
) -> None:
    """Send one request and record it in `reply`. A failure is recorded, not raised."""
    try:
        async with session.post(
            f"{endpoint.url}/v1/chat/completions",
            json=_request_body(endpoint, prompt, generation),
            headers=auth_headers(endpoint.api_key),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=generation.silence_s),
            allow_redirects=False,
        ) as response:
            if response.status == 200:
                await _read_events(response, reply)
            else:
                detail = (await response.content.read(300)).decode(errors="replace")
                reply.error = f"HTTP {response.status}: {detail}"
    except TimeoutError:
        reply.error = "timed out waiting for the server"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        reply.error = f"the connection failed ({error})"
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
        reply.error = f"the stream is not in OpenAI's format ({error})"
    reply.ended = time.perf_counter()


def _request_body(endpoint: Endpoint, prompt: Prompt, generation: Generation) -> dict[str, object]:
    stream_options = {"include_usage": True}
    body = {
        "model": endpoint.model,
        "messages": prompt,
        "max_tokens": generation.max_tokens,
        "temperature": generation.temperature,
        "stream": True,
        "stream_options": stream_options,
        **endpoint.engine_fields(),
    }
    if generation.cache_salt:
        sharing = {"cache_salt": generation.cache_salt, "cache_prompt": True}
        body |= {name: value for name, value in sharing.items() if name in body}
    if endpoint.is_known_engine:
        body["ignore_eos"] = generation.ignore_eos
        stream_options["continuous_usage_stats"] = generation.count_live
    return body


async def _read_events(response: aiohttp.ClientResponse, reply: Reply) -> None:
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if line.startswith(b"data:") and data != b"[DONE]":
            _record(json.loads(data), reply)
        if response.content.total_bytes > MAX_ANSWER_BYTES:
            reply.error = f"the stream ran past {MAX_ANSWER_BYTES // 2**20} MiB"
        if reply.error:
            return
    if reply.finish_reason in (None, "abort"):
        reply.error = "the stream ended before the answer did"


def _record(event: dict[str, Any], reply: Reply) -> None:
    if event.get("error"):
        reply.error = f"{event['error']!s:.300}"
    for choice in event.get("choices") or []:
        delta = choice.get("delta") or {}
        piece = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if piece:
            reply.pieces.append(str(piece))
            reply.chunk_times.append(time.perf_counter())
            if not delta.get("content"):
                reply.reasoning_pieces = len(reply.pieces)
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        # The last token may be an end-of-text token, which has no text.
        if piece or choice.get("finish_reason"):
            reply.last_token = time.perf_counter()
            reply.first_token = reply.first_token or reply.last_token
    if usage := event.get("usage"):
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.counted_tokens = int(usage["completion_tokens"])
        if event.get("choices") and len(reply.chunk_counts) == len(reply.chunk_times) - 1:
            reply.chunk_counts.append(reply.counted_tokens)
    if output_ids := (event.get("sglext") or {}).get("output_ids"):
        reply.token_ids = output_ids[0]
