"""A device on which a pass takes a set time, and the models that run on it.

The models look their next token up, so the host does all that it would do beside a GPU and nothing
else. The drafter agrees with the target on three tokens in four, and where it errs its runner-up is
right half of the time. Its confidence tells nothing.
"""

import select
import time
from typing import NamedTuple

import msgspec
import torch

from spectre_runtime.estimators.costs import Curve
from tests.cuda_standin.graphs import is_capturing, launch
from tests.cuda_standin.trace import Moment

AGREEMENT = 0.75
FIRST_TOKEN = 32  # past the special ones
_CONTEXTS = 65521  # that the models tell apart
_SPIN = select.poll()


class ModelCosts(msgspec.Struct):
    pass_ms: dict[int, float]  # on the device, by tokens
    context_ms: float  # for each token of KV that a pass reads
    eager_ms: float  # on the host, to launch a pass that has no graph


class Setup(msgspec.Struct):
    target: ModelCosts
    drafter: ModelCosts


class Mark(NamedTuple):
    time: float


class TimedDevice:
    def __init__(self, timeline, trace, costs):
        self._timeline, self._trace = timeline, trace
        self._costs, self._curve = costs, Curve(costs.pass_ms)
        self._launched = self._done = 0.0

    def replaying(self):
        self._launched = time.monotonic()

    def wrote(self, tensors):
        """Only events wait here, since watching every operation would slow the host."""

    def mark(self):
        return Mark(max(self._done, time.monotonic()))

    def has_reached(self, mark):
        return time.monotonic() >= mark.time

    def wait_for(self, mark):
        while time.monotonic() < mark.time:
            _SPIN.poll(0)  # as CUDA does: the core stays busy, and other threads may run Python

    def run_pass(self, tokens, lengths):
        if is_capturing():
            launch(self._enqueue, tokens, lengths)
            return
        self.replaying()
        self._enqueue(tokens, lengths)
        self.wait_for(Mark(self._launched + self._costs.eager_ms / 1e3))

    def _enqueue(self, tokens, lengths):
        ms = self._curve(tokens) + self._costs.context_ms * int(lengths.sum())
        self._done = self._timeline.enqueue(self._launched, ms / 1e3)
        self._trace.note(Moment.PASS_BEGINS, self._done - ms / 1e3)
        self._trace.note(Moment.PASS_ENDS, self._done)


def lookup_model(device, vocabulary, drafts):
    """A replacement for a model's `forward`."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    random = torch.Generator().manual_seed(0)
    ordinary = vocabulary - FIRST_TOKEN
    right = torch.randint(ordinary, (_CONTEXTS, 1), generator=random)
    choices = FIRST_TOKEN + (right + torch.arange(3)) % ordinary  # the right token, and two others
    draw = torch.rand(_CONTEXTS, 1, generator=random) * drafts
    wrong = torch.where(draw < (1 + AGREEMENT) / 2, choices[:, [1, 0]], choices[:, 1:])
    best_two = torch.where(draw < AGREEMENT, choices[:, :2], wrong)
    scores = torch.tensor([[24.0, 20.4]])

    def forward(input_ids, positions, batch, **_):
        device.run_pass(len(input_ids), batch.seq_lens)
        contexts = positions.add(input_ids, alpha=7919).remainder_(_CONTEXTS)
        if batch.forward_mode.is_extend_without_speculative():
            contexts = contexts[batch.extend_seq_lens.cumsum(0) - 1]
        logits = torch.empty(len(contexts), vocabulary).zero_()
        logits.scatter_(1, best_two.index_select(0, contexts), scores.expand(len(contexts), 2))
        return LogitsProcessorOutput(next_token_logits=logits)

    return forward
