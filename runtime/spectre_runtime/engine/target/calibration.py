"""At start-up, on the user's own hardware: verification must be right, and its cost is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from spectre_runtime.control.costs import TIMED_PASS_SIZES
from spectre_runtime.engine import batches
from spectre_runtime.engine.device import Stopwatch, to_device
from spectre_runtime.engine.fatal import fatal
from spectre_runtime.engine.target.verify import VerifyPass
from spectre_runtime.engine.target.widths import Widths

_PROMPT = (
    "The river runs through the town and out to the sea, past the old mill and the new bridge."
)
_PREFIX = 4
# Of the logits' spread. A wrong mask or position moves them by about the whole spread.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}
_QUANTISED_TOLERANCE = 0.35  # activations are rounded too, with scales that depend on the pass
_LONGEST_TIMED_PASS_S = 1.2
_TIMING_BUDGET_S = 0.05  # for each size: quick passes are repeated, and the best counts


class Trial:
    """One short private sequence in the target's pool."""

    def __init__(self, worker: Any, widths: Widths, verify: VerifyPass, row: int) -> None:
        self._runner = worker.model_runner
        self._widths = widths
        self._verify = verify
        self._row = row
        prompt = worker.tokenizer.encode(_PROMPT) if worker.tokenizer else [*range(1, 9)]
        self._tokens = (prompt * 8)[: _PREFIX + widths.available[-1]]
        batches.extend(self._runner, [row], [0], [self._tokens[:_PREFIX]])

    def check(self) -> None:
        """Verification at each width against SGLang's ordinary pass over the same tokens."""
        tokens, widths = self._tokens, self._widths
        # A ragged backend has one path for narrow passes and one for wide ones.
        tried = {2, widths.available[-1]} if widths.ragged else widths.available
        ends = sorted({1, *tried})
        expected = {
            end: batches.extend(
                self._runner, [self._row], [_PREFIX], [tokens[_PREFIX : _PREFIX + end]]
            )[0].clone()
            for end in ends
        }
        config = self._runner.model_config
        tolerance = _QUANTISED_TOLERANCE if config.quantization else _TOLERANCE[config.dtype]
        if getattr(self._runner, "kv_cache_dtype", config.dtype) != config.dtype:
            tolerance = _QUANTISED_TOLERANCE
        for width in tried:
            logits = self._pass([width], width)
            for end in (end for end in ends if end <= width):
                error = float((logits[end - 1] - expected[end]).std() / expected[end].std())
                if not error <= tolerance:
                    backend = get_exec().kernel.attention_backend
                    other = "flashinfer" if backend == "triton" else "triton"
                    fatal(
                        f"verification at width {width} disagrees with ordinary decoding on the "
                        f"{backend} attention backend (error {error:.2f}, allowed {tolerance}). "
                        f"Try --target-args '--attention-backend {other}' or "
                        "--target-args '--disable-cuda-graph'."
                    )

    def time_passes(self, agree: Any) -> dict[int, float]:
        """Milliseconds by tokens. `agree` gives every rank the first rank's figure."""
        timings = {}
        for size in TIMED_PASS_SIZES:
            lengths = self._split(size)
            if len(lengths) > self._runner.max_running_requests:
                continue
            samples: list[float] = []
            while len(samples) < 3 and sum(samples) < _TIMING_BUDGET_S:
                stopwatch = Stopwatch(self._runner.device)
                self._pass(lengths, lengths[0])
                stopwatch.stop()
                samples.append(agree(stopwatch.seconds()))
            timings[size] = min(samples) * 1e3
            longest = _LONGEST_TIMED_PASS_S if size < 64 or self._runner.device != "cpu" else 0
            if size > 2 and min(samples) > longest:
                break
        # A pass that seemed slower than a larger one was disturbed.
        return {size: min(ms for n, ms in timings.items() if n >= size) for size in timings}

    def _split(self, size: int) -> list[int]:
        available = self._widths.available
        if self._widths.ragged:
            return [min(available[-1], size - done) for done in range(0, size, available[-1])]
        width = max(width for width in available if size % width == 0)
        return [width] * (size // width)

    def _pass(self, lengths: list[int], width: int) -> torch.Tensor:
        runner, count = self._runner, len(lengths)
        batch = batches.private_batch(runner, [self._row] * count, [_PREFIX] * count)
        last = to_device([self._tokens[_PREFIX]] * count, runner.device)
        drafts = [self._tokens[_PREFIX + 1 : _PREFIX + length] for length in lengths]
        chains = self._verify.chains(last, drafts, width)
        return self._verify.run(batch, chains, lengths).logits_output.next_token_logits


@contextmanager
def trial(worker: Any, widths: Widths, verify: VerifyPass) -> Iterator[Trial]:
    table, allocator = worker.get_memory_pool()
    pages = -(-(_PREFIX + widths.available[-1]) // allocator.page_size)
    rows, slots = table.alloc_rows(1), allocator.alloc(pages * allocator.page_size)
    if slots is None:
        fatal("the target's KV pool cannot hold one round. Raise --max-total-tokens.")
    table.req_to_token[rows[0], : len(slots)] = slots.to(table.req_to_token.dtype)
    try:
        yield Trial(worker, widths, verify, rows[0])
    finally:
        allocator.free(slots)
        table.free_rows(rows)
        torch.get_device_module(
            worker.model_runner.device
        ).synchronize()  # rounds use other streams
