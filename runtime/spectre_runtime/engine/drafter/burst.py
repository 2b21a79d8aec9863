"""A burst of draft steps: one upload, replays back to back, and one wait."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, groupby, zip_longest
from operator import add, gt, itemgetter

import numpy
import torch

from spectre_runtime.engine.drafter.kv import KvSequence
from spectre_runtime.engine.drafter.step_graphs import (
    COLUMNS,
    MAX_BURST_STEPS,
    POSITION,
    ROW,
    STEPS_LEFT,
    TOKEN,
    StepGraphs,
)
from spectre_runtime.engine.noise.host import TOP_K
from spectre_runtime.engine.passes.device import Stopwatch, cells_of, host_buffer
from spectre_runtime.link.protocol.model import Guess
from spectre_runtime.link.protocol.peer import CATCH_UP

_PADDING = (0,) * COLUMNS


class BurstRunner:
    """Tokens before a sequence's last only have their KV stored. They can share a step with later
    ones, because each layer stores the KV of all rows before any row attends. Recurrent layers
    take them one step at a time."""

    def __init__(self, graphs: StepGraphs) -> None:
        self.graphs = graphs
        self.max_rows = graphs.sizes[-1]
        self.max_tokens = CATCH_UP * self.max_rows
        # Every burst ends with a wait, so the next one may write to these at once.
        staged = (MAX_BURST_STEPS if graphs.is_sequential else CATCH_UP + 2) * self.max_rows
        self._staged = host_buffer((staged, COLUMNS), torch.int64, graphs.device)
        self._staged_cells = cells_of(self._staged)
        self.fetched = host_buffer(graphs.outputs.shape, torch.float32, graphs.device)

    def run(
        self,
        rows: Sequence[int],
        cached_lens: Sequence[int],
        tokens: Sequence[Sequence[int]],
        steps: int,
        min_batch_size: int = 0,
    ) -> tuple[list[list[Guess]], float]:
        """`steps` guesses after each sequence's new tokens, and the device's seconds."""
        graphs, count, largest = self.graphs, len(rows), self.max_rows
        last, earlier = [], []
        for row, cached_len, new in zip(rows, cached_lens, tokens, strict=True):
            if len(new) > 1:
                earlier += [(row, cached_len + i, token, 1, 0) for i, token in enumerate(new[:-1])]
            last.append((row, cached_len + len(new) - 1, new[-1], steps, 0))
        if graphs.is_sequential:
            by_sequence = [list(own) for _, own in groupby(earlier, itemgetter(ROW))]
            batches = [list(filter(None, step)) for step in zip_longest(*by_sequence)] + [last]
        else:
            overflow = max(0, count + len(earlier) - largest)
            starts = range(0, overflow, largest)
            batches = [earlier[at : min(at + largest, overflow)] for at in starts]
            batches.append(last + earlier[overflow:])
        sizes = [graphs.size_for(max(len(batch), min_batch_size)) for batch in batches]
        padded = (b + [_PADDING] * (size - len(b)) for b, size in zip(batches, sizes, strict=True))
        cells = array("q", chain.from_iterable(chain.from_iterable(padded)))
        self._staged_cells[: len(cells)] = cells
        fetched = self.fetched.numpy()[:count, :steps]

        stopwatch, start = Stopwatch(graphs.device), 0
        for size in sizes:
            graphs.inputs[:size].copy_(self._staged[start : start + size], non_blocking=True)
            graphs.replay(size)
            start += size
        graphs.replay(graphs.size_for(max(count, min_batch_size)), steps - 1)
        self.fetched[:count].copy_(graphs.outputs[:count], non_blocking=True)
        stopwatch.stop()
        seconds = stopwatch.seconds()
        return as_guesses(fetched), seconds


class ExpressBurst:
    """A burst that lacks only the outcome of the target's pass.

    Each sequence has two rows. The first feeds the target's own token, wherever the run ends. The
    second feeds the last draft, and is padding unless that was accepted. Recurrent layers take the
    second rows in a step of their own, before the first, as does a batch too large for one step.
    """

    def __init__(
        self,
        bursts: BurstRunner,
        on_stream: Callable[[], AbstractContextManager[None]],
        overlapped_work: Callable[[], None],
        vocabulary: int,
        caches: Sequence[KvSequence],
        committed: Sequence[int],
        unfed: Sequence[int],
        steps: int,
    ) -> None:
        self._graphs = graphs = bursts.graphs
        self._on_stream = on_stream
        self._overlapped_work = overlapped_work  # done on the host while the steps run
        self._last_id = vocabulary - 1
        count = len(caches)
        self._size = size = graphs.size_for(count)
        is_split = graphs.is_sequential or 2 * count > bursts.max_rows
        self._first_size = size if is_split else graphs.size_for(2 * count)
        second = size if is_split else count  # where the second rows start
        staged = host_buffer(
            (max(self._first_size, 2 * second), COLUMNS), torch.int64, graphs.device
        )
        bonus, last_draft = staged.numpy()[:count], staged.numpy()[second : second + count]
        self._bases = [length - 1 for length in committed]
        self._cached_lens = [cache.length for cache in caches]
        bonus[:, ROW] = last_draft[:, ROW] = [cache.row for cache in caches]
        bonus[:, STEPS_LEFT], last_draft[:, POSITION] = steps, self._cached_lens
        last_draft[:, TOKEN] = numpy.minimum(unfed, self._last_id)
        # `run` fills these without numpy, whose code has left the CPU's caches by then.
        cells, span = cells_of(staged), count * COLUMNS
        self._positions, self._tokens = (cells[c:span:COLUMNS] for c in (POSITION, TOKEN))
        self._unfed_steps = cells[second * COLUMNS :][STEPS_LEFT:span:COLUMNS]
        self._device_inputs = graphs.inputs[: self._first_size]
        self._host_inputs = staged[: self._first_size]
        self._earlier_inputs = staged[second:] if is_split else None
        self._host_outputs, self._device_outputs = bursts.fetched[:count], graphs.outputs[:count]
        self._fetched = self._host_outputs.numpy()
        self._stopwatch = Stopwatch(graphs.device, running=False)
        self._steps = 0

    def run(
        self,
        gained: Sequence[int],
        last_tokens: Sequence[int],
        steps: int,
        further: Callable[[list[list[float]]], int] | None,
    ) -> tuple[list[list[int]], float]:
        if max(last_tokens) > self._last_id:  # the target's vocabulary may be larger than ours
            last_tokens = [min(token, self._last_id) for token in last_tokens]
        self._positions[:] = positions = array("q", map(add, self._bases, gained))
        self._tokens[:] = array("q", last_tokens)
        self._unfed_steps[:] = array("q", map(gt, positions, self._cached_lens))
        with self._on_stream():
            self._stopwatch.start()
            if self._earlier_inputs is not None and any(self._unfed_steps):
                self._device_inputs.copy_(self._earlier_inputs, non_blocking=True)
                self._graphs.replay(self._first_size)
            self._device_inputs.copy_(self._host_inputs, non_blocking=True)
            self._graphs.replay(self._first_size)
            self._steps = 1
            self._continue_for(steps - 1)
        self._overlapped_work()
        seconds = self._stopwatch.seconds()
        while further and (steps := further(self._fetched[:, : self._steps, TOP_K].tolist())):
            with self._on_stream():
                self._stopwatch.start()
                self._continue_for(steps)
            seconds += self._stopwatch.seconds()
        return self._fetched[:, : self._steps, 0].astype(int).tolist(), seconds

    def guesses(self) -> list[list[Guess]]:
        return as_guesses(self._fetched[:, : self._steps])

    def _continue_for(self, steps: int) -> None:
        self._graphs.replay(self._size, steps)
        self._steps += steps
        self._host_outputs.copy_(self._device_outputs, non_blocking=True)
        self._stopwatch.stop()


def as_guesses(fetched: numpy.ndarray) -> list[list[Guess]]:
    tokens = fetched[..., :TOP_K].astype(int).tolist()
    probabilities = fetched[..., TOP_K:].tolist()
    return [list(map(Guess, *pair)) for pair in zip(tokens, probabilities, strict=True)]
