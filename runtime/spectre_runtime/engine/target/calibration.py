"""At start-up, on the user's own hardware: verification must be right, and its cost is measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from random import Random
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from spectre_runtime.control.costs import TIMED_PASS_SIZES
from spectre_runtime.engine import batches
from spectre_runtime.engine.device import Stopwatch, to_device
from spectre_runtime.engine.fast_paths import MismatchError, tolerance
from spectre_runtime.engine.fatal import fatal
from spectre_runtime.engine.graphs import has_graphs
from spectre_runtime.engine.target.verify import Launched, VerifyPass
from spectre_runtime.engine.target.widths import Widths

_PROMPT = (
    "The river runs through the town and out to the sea, past the old mill and the new bridge."
)
_LEAST_PREFIX = 4
_CHECKED_BATCH = 3  # graphs pad it
_LONGEST_TIMED_PASS_S = 1.2
_TIMING_BUDGET_S = 0.05  # for each size: quick passes are repeated, and the best counts


class Trial:
    """One short private sequence in the target's pool."""

    def __init__(self, worker: Any, widths: Widths, verify: VerifyPass, row: int) -> None:
        self._runner = runner = worker.model_runner
        self._widths = widths
        self._verify = verify
        self._row = row
        self.prepares_ahead = False  # until `check_late_drafts` has passed
        self._prefix = prefix = _prefix_length(runner.page_size)
        prompt = worker.tokenizer.encode(_PROMPT) if worker.tokenizer else [*range(1, 9)]
        self._tokens = list(islice(cycle(prompt), prefix + widths.available[-1]))
        self._expected: dict[int, torch.Tensor] = {}  # logits after so many tokens of the chain
        batches.extend(runner, [row], [0], [self._tokens[:prefix]])

    def check(self) -> None:
        """Verification at each width against SGLang's ordinary pass over the same tokens."""
        tokens, widths, prefix = self._tokens, self._widths, self._prefix
        # A ragged backend has one path for narrow passes and one for wide ones.
        tried = {2, widths.available[-1]} if widths.ragged else widths.available
        for end in sorted({1, *tried}):
            chain = tokens[prefix : prefix + end]
            logits = batches.extend(self._runner, [self._row], [prefix], [chain])
            self._expected[end] = logits[0].clone()
        allowed = tolerance(self._runner)
        for width in tried:
            if not (error := self._error(width, ahead=False)) <= allowed:
                backend = get_exec().kernel.attention_backend
                other = "flashinfer" if backend == "triton" else "triton"
                fatal(
                    f"verification at width {width} disagrees with ordinary decoding on the "
                    f"{backend} attention backend (error {error:.2f}, allowed {allowed}). "
                    f"Try --target-args '--attention-backend {other}' or "
                    "--target-args '--disable-cuda-graph'."
                )

    def check_late_drafts(self, agree: Callable[[float], float]) -> None:
        """The same for passes that are prepared before their drafts. Call after `check`."""
        allowed = tolerance(self._runner)
        for width in self._widths.available[1:]:
            if not (error := agree(self._error(width, ahead=True))) <= allowed:
                raise MismatchError(
                    f"width {width} disagrees with ordinary decoding", error, allowed
                )
        self.prepares_ahead = True

    def time_passes(self, agree: Any) -> dict[int, float]:
        """Milliseconds by tokens. `agree` gives every rank the first rank's figure."""
        timings, on_cpu = {}, self._runner.device == "cpu" and not has_graphs(self._runner)
        for size in TIMED_PASS_SIZES:
            lengths = self._split(size)
            if len(lengths) > self._runner.max_running_requests:
                continue
            samples: list[float] = []
            while len(samples) < 3 and sum(samples) < _TIMING_BUDGET_S:
                stopwatch = self._timed_pass(lengths)
                stopwatch.stop()
                samples.append(agree(stopwatch.seconds()))
            timings[size] = min(samples) * 1e3
            longest = _LONGEST_TIMED_PASS_S if size < 64 or not on_cpu else 0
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

    def _error(self, width: int, ahead: bool) -> float:
        """The worst, as a share of the logits' spread."""
        chain, errors = self._tokens[self._prefix :][:width], []
        for count in self._checked_batches(width, ahead):
            output = self._pass([chain] * count, width, ahead).result.logits_output
            logits = output.next_token_logits[-_CHECKED_BATCH * width :]
            for end, expected in self._expected.items():
                if end <= width:
                    errors.append((logits[end - 1 :: width] - expected).std(1) / expected.std())
        return float(torch.cat(errors).max())

    def _checked_batches(self, width: int, ahead: bool) -> list[int]:
        """One request, a batch that graphs pad, and at one width a batch too large for them."""
        widths = self._widths
        counts = [1, _CHECKED_BATCH] if widths.has_graph(width, _CHECKED_BATCH) else [1]
        if not ahead and has_graphs(self._runner) and width == widths.available[-2]:
            beyond = (
                n
                for n in range(2, self._runner.max_running_requests + 1)
                if not widths.has_graph(width, n)
            )
            counts += islice(beyond, 1)
        return counts

    def _timed_pass(self, lengths: list[int]) -> Stopwatch:
        """Rounds prepare a pass while the device is busy, so a graph is timed from its replay."""
        # Equal rows would all go to the same few experts, and a mixture would look too cheap.
        random, ids = Random(0), range(self._runner.model_config.vocab_size // 2)
        chains = [random.choices(ids, k=length) for length in lengths]
        ahead = self.prepares_ahead and self._widths.has_graph(lengths[0], len(lengths))
        return self._pass(chains, lengths[0], ahead).stopwatch

    def _pass(self, chains: list[list[int]], width: int, ahead: bool) -> Launched:
        runner, count = self._runner, len(chains)
        batch = batches.private_batch(runner, [self._row] * count, [self._prefix] * count)
        last = to_device([chain[0] for chain in chains], runner.device)
        drafts = [chain[1:] for chain in chains]
        if ahead:
            return self._verify.launch_ahead(batch, last, width, lambda: drafts)
        return self._verify.launch(batch, last, width, drafts)


def _prefix_length(page_size: int) -> int:
    """One short of a page's end, so that a chain with drafts crosses into the next page."""
    return -(-(_LEAST_PREFIX + 1) // page_size) * page_size - 1


@contextmanager
def trial(worker: Any, widths: Widths, verify: VerifyPass) -> Iterator[Trial]:
    table, allocator = worker.get_memory_pool()
    pages = -(-(_prefix_length(allocator.page_size) + widths.available[-1]) // allocator.page_size)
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
