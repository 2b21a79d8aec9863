"""A burst of draft steps: one upload, replays back to back, and one wait."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from operator import add, gt
from typing import Any

import numpy
import torch

from spectre_runtime.engine.device import Stopwatch, cells_of, host_buffer
from spectre_runtime.engine.drafter.step_graphs import (
    COLUMNS,
    POSITION,
    RANKS,
    ROW,
    STEPS_LEFT,
    TOKEN,
    StepGraphs,
)
from spectre_runtime.protocol.model import Guess
from spectre_runtime.protocol.peer import CATCH_UP

_PADDING = (0,) * COLUMNS


class Bursts:
    """Tokens before a sequence's last only have their KV stored. They can share a step with later
    ones, because each layer stores the KV of all rows before any row attends."""

    def __init__(self, graphs: StepGraphs) -> None:
        self.graphs = graphs
        self.most_rows = graphs.sizes[-1]
        self.most_tokens = CATCH_UP * self.most_rows
        # Every burst ends with a wait, so the next one may write to these at once.
        staged = self.most_tokens + 2 * self.most_rows
        self._staged = host_buffer((staged, COLUMNS), torch.int64, graphs.device)
        self._staged_cells = cells_of(self._staged)
        self.fetched = host_buffer(graphs.outputs.shape, torch.float32, graphs.device)

    def run(
        self,
        rows: Sequence[int],
        cached: Sequence[int],
        tokens: Sequence[Sequence[int]],
        steps: int,
        least_size: int = 0,
    ) -> tuple[list[list[Guess]], float]:
        """`steps` guesses after each sequence's new tokens, and the device's seconds."""
        graphs, count, largest = self.graphs, len(rows), self.most_rows
        last, earlier = [], []
        for row, held, new in zip(rows, cached, tokens, strict=True):
            if len(new) > 1:
                earlier += [(row, held + i, token, 1, 0) for i, token in enumerate(new[:-1])]
            last.append((row, held + len(new) - 1, new[-1], steps, 0))
        overflow = max(0, count + len(earlier) - largest)
        batches = [earlier[at : min(at + largest, overflow)] for at in range(0, overflow, largest)]
        batches.append(last + earlier[overflow:])
        sizes = [graphs.size_for(max(len(batch), least_size)) for batch in batches]
        padded = (b + [_PADDING] * (size - len(b)) for b, size in zip(batches, sizes, strict=True))
        cells = array("q", chain.from_iterable(chain.from_iterable(padded)))
        self._staged_cells[: len(cells)] = cells
        fetched = self.fetched.numpy()[:count, :steps]

        stopwatch, start = Stopwatch(graphs.device), 0
        for size in sizes:
            graphs.inputs[:size].copy_(self._staged[start : start + size], non_blocking=True)
            graphs.replay(size)
            start += size
        graphs.replay(graphs.size_for(max(count, least_size)), steps - 1)
        self.fetched[:count].copy_(graphs.outputs[:count], non_blocking=True)
        stopwatch.stop()
        seconds = stopwatch.seconds()
        return _guesses(fetched), seconds


class PreparedBurst:
    """A burst that lacks only the outcome of the target's pass.

    Each sequence has two rows. The first feeds the target's own token, wherever the run ends. The
    second feeds the last draft, and is padding unless that was accepted.
    """

    def __init__(
        self,
        bursts: Bursts,
        on_stream: Callable[[], AbstractContextManager[None]],
        meanwhile: Callable[[], None],
        vocabulary: int,
        caches: Sequence[Any],
        committed: Sequence[int],
        unfed: Sequence[int],
        steps: int,
    ) -> None:
        self._graphs = graphs = bursts.graphs
        self._on_stream = on_stream
        self._meanwhile = meanwhile  # host work that hides behind the steps
        self._last_id = vocabulary - 1
        count = len(caches)
        self._first_size, self._size = graphs.size_for(2 * count), graphs.size_for(count)
        staged = host_buffer((self._first_size, COLUMNS), torch.int64, graphs.device)
        bonus, last_draft = staged.numpy()[:count], staged.numpy()[count : 2 * count]
        self._bases = [length - 1 for length in committed]
        self._cached = [cache.length for cache in caches]
        bonus[:, ROW] = last_draft[:, ROW] = [cache.row for cache in caches]
        bonus[:, STEPS_LEFT], last_draft[:, POSITION] = steps, self._cached
        last_draft[:, TOKEN] = numpy.minimum(unfed, self._last_id)
        # `run` fills these without numpy, whose code has left the CPU's caches by then.
        cells, middle = cells_of(staged), count * COLUMNS
        self._positions, self._tokens = (cells[c:middle:COLUMNS] for c in (POSITION, TOKEN))
        self._unfed_steps = cells[middle + STEPS_LEFT : 2 * middle : COLUMNS]
        self._upload = graphs.inputs[: len(staged)], staged
        self._download = bursts.fetched[:count], graphs.outputs[:count]
        self._fetched = self._download[0].numpy()
        self._stopwatch = Stopwatch(graphs.device, running=False)
        self._steps = 0

    def run(
        self,
        gained: Sequence[int],
        last_tokens: Sequence[int],
        steps: int,
        further: Callable[[list[list[float]]], int] | None,
    ) -> tuple[list[list[int]], float]:
        if max(last_tokens) > self._last_id:  # the target's table may be longer than ours
            last_tokens = [min(token, self._last_id) for token in last_tokens]
        self._positions[:] = positions = array("q", map(add, self._bases, gained))
        self._tokens[:] = array("q", last_tokens)
        self._unfed_steps[:] = array("q", map(gt, positions, self._cached))
        with self._on_stream():
            self._stopwatch.start()
            self._upload[0].copy_(self._upload[1], non_blocking=True)
            self._graphs.replay(self._first_size)
            self._steps = 1
            self._continue_for(steps - 1)
        self._meanwhile()
        seconds = self._stopwatch.seconds()
        while further and (steps := further(self._fetched[:, : self._steps, RANKS].tolist())):
            with self._on_stream():
                self._stopwatch.start()
                self._continue_for(steps)
            seconds += self._stopwatch.seconds()
        return self._fetched[:, : self._steps, 0].astype(int).tolist(), seconds

    def guesses(self) -> list[list[Guess]]:
        return _guesses(self._fetched[:, : self._steps])

    def _continue_for(self, steps: int) -> None:
        self._graphs.replay(self._size, steps)
        self._steps += steps
        self._download[0].copy_(self._download[1], non_blocking=True)
        self._stopwatch.stop()


def _guesses(fetched: numpy.ndarray) -> list[list[Guess]]:
    tokens, chances = fetched[..., :RANKS].astype(int).tolist(), fetched[..., RANKS:].tolist()
    return [list(map(Guess, *pair)) for pair in zip(tokens, chances, strict=True)]
