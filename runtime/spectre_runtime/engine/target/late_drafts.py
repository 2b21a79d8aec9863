"""Drafts that enter a pass at the last moment, when all else is ready for its graph to replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_before_replay: Callable[[Any], None] | None = None


@contextmanager
def before_replay(callback: Callable[[Any], None] | None) -> Iterator[None]:
    """`callback` gets the graph's buffer of input ids, if the body goes to replay a graph."""
    global _before_replay
    _before_replay = callback
    try:
        yield
    finally:
        _before_replay = None


def load_then_call_back(
    original: Callable[..., None], graphs: Any, *args: Any, **kwargs: Any
) -> None:
    original(graphs, *args, **kwargs)
    if _before_replay:
        _before_replay(graphs.buffers.input_ids)
