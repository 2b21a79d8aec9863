"""A trace as requests for one target."""

import secrets
from collections.abc import Sequence
from typing import overload

from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.datasets.trace import Trace, TraceRequest
from spectre_runtime.measure.datasets.trace_prompts import TraceText, fitted
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.load import RequestPlan


class Replay:
    def __init__(
        self,
        trace: Trace,
        prompts: Sequence[Prompt],
        target: Endpoint,
        max_tokens: int,
        kv_capacity: int | None = None,
    ) -> None:
        context = target.call("/v1/models")["data"][0]["max_model_len"]
        self.context = min(context, kv_capacity or context)
        self._requests = [fitted(request, self.context, max_tokens) for request in trace.requests]
        self.shortened = sum(
            sent != request._replace(output_tokens=min(request.output_tokens, max_tokens))
            for sent, request in zip(self._requests, trace.requests, strict=True)
        )
        self._text = TraceText.for_target(target, prompts, trace.block_tokens)

    def prompts(self, numbers: range) -> Sequence[Prompt]:
        return _LazyPrompts(self._text, self._requests, numbers)

    def plans(self, numbers: range, speed: float) -> list[RequestPlan]:
        """For one run, whose requests share cached prefixes with each other alone."""
        requests = self._requests[numbers.start : numbers.stop]
        salt = secrets.token_hex(8)
        return [
            RequestPlan(
                category=request.category,
                arrival_s=(request.arrival_s - requests[0].arrival_s) / speed,
                output_tokens=request.output_tokens,
                cache_salt=salt if request.blocks else None,
            )
            for request in requests
        ]


class _LazyPrompts(Sequence[Prompt]):
    """Each is written when it is needed: an hour of Mooncake's trace is a gigabyte of text."""

    def __init__(self, text: TraceText, requests: list[TraceRequest], numbers: range) -> None:
        self._text, self._requests, self._numbers = text, requests, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | Sequence[Prompt]:
        if isinstance(index, slice):
            return _LazyPrompts(self._text, self._requests, self._numbers[index])
        number = self._numbers[index]
        return self._text.prompt(number, self._requests[number])
