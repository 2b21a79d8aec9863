"""Checks at start-up that verification is right on this hardware, and times its passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from random import Random
from typing import NamedTuple, NoReturn

import torch
from msgspec.structs import replace
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_parallel

from spectre_runtime.engine.passes import batches
from spectre_runtime.engine.passes.device import Stopwatch, to_device
from spectre_runtime.engine.passes.graphs import has_graphs
from spectre_runtime.engine.passes.pools import state_table
from spectre_runtime.engine.startup.fast_paths import MismatchError, or_fall_back, tolerance
from spectre_runtime.engine.startup.fatal import fatal
from spectre_runtime.engine.target.recurrent import RecurrentStates
from spectre_runtime.engine.target.scratch_sequence import ScratchSequence, scratch_sequence
from spectre_runtime.engine.target.unsupported import model_refusal
from spectre_runtime.engine.target.verify import LaunchedPass, VerifyPass
from spectre_runtime.engine.target.width_backends import WidthBackends
from spectre_runtime.engine.target.window_check import width_with_wrong_window
from spectre_runtime.estimators.costs import TIMED_PASS_SIZES
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.worker_spec import TargetSpec

_PROMPT = (
    "The river runs through the town and out to the sea, past the old mill and the new bridge."
)
_MIN_LENGTH = 5
_MAX_CPU_WINDOW = 256  # a longer one takes a CPU minutes to fill
_CHECKED_BATCH_SIZE = 3  # graphs pad it
_LONGEST_TIMED_PASS_S = 1.2
_TIMING_BUDGET_S = 0.05  # for each size: quick passes are repeated, and the best counts


class StartupResult(NamedTuple):
    costs: Costs
    prepares_ahead: bool  # a graph's pass may be prepared before its drafts arrive
    fallbacks: list[str]


def run_startup_checks(
    worker: TpModelWorker,
    backends: WidthBackends,
    verify: VerifyPass,
    states: RecurrentStates | None,
    spec: TargetSpec,
) -> StartupResult:
    """Call on every rank. It ends the process if verification would give wrong tokens."""
    runner, fallbacks = worker.model_runner, list[str]()
    if reason := model_refusal(runner.model_config, spec.model):
        fatal(reason)
    # Saved costs show that this setup has passed. A GPU's graphs are new at every start, and
    # timing its passes takes seconds and warms them.
    if spec.costs is not None and runner.device == "cpu" and not has_graphs(runner):
        return StartupResult(spec.costs, False, fallbacks)
    if width := width_with_wrong_window(worker, backends, verify):
        refuse_backend(f"width {width} sees other keys than the model's window holds,")
    check_window_edge(worker, backends, verify)
    with startup_check(worker, backends, verify) as check:
        check.check_verification()
        if states:
            check.check_rollback(states)
        if has_graphs(runner) and spec.fast_paths:
            with or_fall_back(fallbacks, "passes are prepared after their drafts arrive"):
                check.check_late_drafts()
        costs = replace(spec.costs or Costs(verify_ms={}), verify_ms=check.time_passes())
    return StartupResult(costs, check.prepares_ahead, fallbacks)


class StartupCheck:
    """Runs its passes on one short private sequence in the target's KV pool."""

    def __init__(
        self,
        worker: TpModelWorker,
        backends: WidthBackends,
        verify: VerifyPass,
        sequence: ScratchSequence,
        prefix_len: int,
    ) -> None:
        self._runner = worker.model_runner
        self._backends = backends
        self._verify = verify
        self._sequence = sequence
        self.prepares_ahead = False  # until `check_late_drafts` has passed
        self._prefix_len = prefix_len
        prompt = worker.tokenizer.encode(_PROMPT) if worker.tokenizer else [*range(1, 9)]
        self._tokens = list(islice(cycle(prompt), prefix_len + backends.widths[-1]))
        self._expected_logits: dict[int, torch.Tensor] = {}  # after so many tokens of the chain
        sequence.prefill(self._tokens[:prefix_len])

    def check_verification(self) -> None:
        """Verification at each width against SGLang's ordinary pass over the same tokens."""
        backends = self._backends
        # A ragged backend has one path for narrow passes and one for wide ones.
        tried = {2, backends.widths[-1]} if backends.ragged else backends.widths
        self._expected_logits = {end: self._ordinary_logits(end) for end in sorted({1, *tried})}
        allowed = tolerance(self._runner)
        for width in tried:
            if not (error := self._max_error(width, ahead=False)) <= allowed:
                figures = f" (error {error:.2f}, allowed {allowed})"
                refuse_backend(f"width {width} disagrees with ordinary decoding", figures)

    def check_rollback(self, states: RecurrentStates) -> None:
        """The token after a run that was cut short must see the state at the run's end."""
        runner, prefix_len = self._runner, self._prefix_len
        count = min(_CHECKED_BATCH_SIZE, runner.max_running_requests)
        chain, rows = self._tokens[prefix_len:], self._sequence.rows(count)
        for width in self._backends.widths:
            accepted = max(1, width // 2)
            expected = self._ordinary_logits(accepted + 1)
            self._sequence.rewind(count)
            batch = batches.private_batch(runner, rows, [prefix_len] * count)
            last = to_device(chain[:1] * count, runner.device)
            # Or a kernel that writes to the wrong place would find an earlier pass's right state.
            _fill_state_scratch(runner, count, torch.nan)
            self._verify.launch(batch, last, width, [chain[1:width]] * count)
            states.commit(batch, to_device([accepted] * count, runner.device, torch.int32), width)
            logits = batches.extend(runner, rows[-1:], [prefix_len + accepted], [[chain[accepted]]])
            _fill_state_scratch(runner, count, 0.0)
            error, allowed = float((logits[0] - expected).std() / expected.std()), tolerance(runner)
            if not error <= allowed:
                fatal(
                    f"the recurrent state is wrong after a rollback at width {width} (error "
                    f"{error:.2f}, allowed {allowed}). "
                    "Try --target-args '--linear-attn-decode-backend triton --disable-cuda-graph'."
                )

    def check_late_drafts(self) -> None:
        """The same for passes prepared before their drafts. Call after `check_verification`."""
        allowed = tolerance(self._runner)
        for width in self._backends.widths[1:]:
            if not (error := _from_first_rank(self._max_error(width, ahead=True))) <= allowed:
                raise MismatchError(
                    f"width {width} disagrees with ordinary decoding", error, allowed
                )
        self.prepares_ahead = True

    def time_passes(self) -> dict[int, float]:
        """Milliseconds for a pass, by its number of tokens."""
        timings, on_cpu = {}, self._runner.device == "cpu" and not has_graphs(self._runner)
        for size in TIMED_PASS_SIZES:
            lengths = self._chain_lengths(size)
            if len(lengths) > self._runner.max_running_requests:
                continue
            samples: list[float] = []
            while len(samples) < 3 and sum(samples) < _TIMING_BUDGET_S:
                stopwatch = self._timed_pass(lengths)
                stopwatch.stop()
                samples.append(_from_first_rank(stopwatch.seconds()))
            timings[size] = min(samples) * 1e3
            longest = _LONGEST_TIMED_PASS_S if size < 64 or not on_cpu else 0
            if size > 2 and min(samples) > longest:
                break
        # A pass that was timed slower than a larger one is noise, and takes the larger one's time.
        return {size: min(ms for n, ms in timings.items() if n >= size) for size in timings}

    def _chain_lengths(self, size: int) -> list[int]:
        widths = self._backends.widths
        if self._backends.ragged:
            return [min(widths[-1], size - done) for done in range(0, size, widths[-1])]
        width = max(width for width in widths if size % width == 0)
        return [width] * (size // width)

    def _ordinary_logits(self, end: int) -> torch.Tensor:
        """After so many tokens of the chain."""
        self._sequence.rewind()
        rows, chain = self._sequence.rows(1), self._tokens[self._prefix_len :][:end]
        return batches.extend(self._runner, rows, [self._prefix_len], [chain])[0].clone()

    def _max_error(self, width: int, ahead: bool) -> float:
        """The largest error in the logits, as a share of their standard deviation."""
        chain, errors = self._tokens[self._prefix_len :][:width], []
        for count in self._checked_batch_sizes(width, ahead):
            self._sequence.rewind(count)
            output = self._run_pass([chain] * count, width, ahead).result.logits_output
            logits = output.next_token_logits[-_CHECKED_BATCH_SIZE * width :]
            for end, expected in self._expected_logits.items():
                if end <= width:
                    errors.append((logits[end - 1 :: width] - expected).std(1) / expected.std())
        return float(torch.cat(errors).max())

    def _checked_batch_sizes(self, width: int, ahead: bool) -> list[int]:
        """One request, a batch that graphs pad, and at one width a batch too large for them."""
        backends = self._backends
        several = min(_CHECKED_BATCH_SIZE, self._runner.max_running_requests)
        counts = [1, several] if backends.has_graph(width, several) else [1]
        if not ahead and has_graphs(self._runner) and width == backends.widths[-2]:
            beyond = (
                n
                for n in range(2, self._runner.max_running_requests + 1)
                if not backends.has_graph(width, n)
            )
            counts.extend(islice(beyond, 1))
        return counts

    def _timed_pass(self, lengths: list[int]) -> Stopwatch:
        """Rounds prepare a pass while the device is busy, so a graph is timed from its replay."""
        # Equal rows would all go to the same few experts, and a mixture would look too cheap.
        random, ids = Random(0), range(self._runner.model_config.vocab_size // 2)
        chains = [random.choices(ids, k=length) for length in lengths]
        ahead = self.prepares_ahead and self._backends.has_graph(lengths[0], len(lengths))
        return self._run_pass(chains, lengths[0], ahead).stopwatch

    def _run_pass(self, chains: list[list[int]], width: int, ahead: bool) -> LaunchedPass:
        runner, count = self._runner, len(chains)
        batch = batches.private_batch(
            runner, self._sequence.rows(count), [self._prefix_len] * count
        )
        last = to_device([chain[0] for chain in chains], runner.device)
        drafts = [chain[1:] for chain in chains]
        if ahead:
            return self._verify.launch_ahead(batch, last, width, lambda: drafts)
        return self._verify.launch(batch, last, width, drafts)


@contextmanager
def startup_check(
    worker: TpModelWorker,
    backends: WidthBackends,
    verify: VerifyPass,
    min_length: int = _MIN_LENGTH,
) -> Iterator[StartupCheck]:
    # One short of a page's end, so that a chain with drafts crosses into the next page.
    page_size = worker.model_runner.page_size
    prefix_len = -(-min_length // page_size) * page_size - 1
    with scratch_sequence(worker, prefix_len + backends.widths[-1]) as sequence:
        yield StartupCheck(worker, backends, verify, sequence, prefix_len)


def check_window_edge(worker: TpModelWorker, backends: WidthBackends, verify: VerifyPass) -> None:
    """Verifies a chain that has a whole window behind its own, if the pool has room for that."""
    runner, (_, allocator) = worker.model_runner, worker.get_memory_pool()
    window = runner.attention_chunk_size or runner.sliding_window_size or 0
    room = min(allocator.available_size(), runner.model_config.context_len)
    fits = 2 * (window + runner.page_size) + backends.widths[-1] <= room
    if window > 0 and fits and (runner.device != "cpu" or window <= _MAX_CPU_WINDOW):
        with startup_check(worker, backends, verify, 2 * window) as check:
            check.check_verification()


def refuse_backend(fault: str, figures: str = "") -> NoReturn:
    backend = get_exec().kernel.attention_backend
    other = "flashinfer" if backend == "triton" else "triton"
    fatal(
        f"verification at {fault} on the {backend} attention backend{figures}. "
        f"Try --target-args '--attention-backend {other}' or --target-args '--disable-cuda-graph'."
    )


def _fill_state_scratch(runner: ModelRunner, requests: int, value: float) -> None:
    """Where a verification of so many requests keeps the state after each position."""
    if (table := state_table(runner)) is not None:
        scratch = getattr(table.mamba_pool.mamba_cache, "intermediate_ssm", None)
        if scratch is not None:
            scratch[:, :requests] = value


def _from_first_rank(value: float) -> float:
    return get_parallel().tp_group.broadcast_object(value, src=0)
