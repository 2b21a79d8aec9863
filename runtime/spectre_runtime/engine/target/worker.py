"""The speculative worker that SGLang's scheduler calls for every batch, on every rank."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_utils import record_stream_for_v2_verify

from spectre_runtime.engine.device import Stopwatch, describe_device
from spectre_runtime.engine.pools import require_plain_kv
from spectre_runtime.engine.target.algorithm import Relay
from spectre_runtime.engine.target.calibration import trial
from spectre_runtime.engine.target.director import Director
from spectre_runtime.engine.target.penalties import chain_penalties
from spectre_runtime.engine.target.sampling import run_lengths, sample_chains
from spectre_runtime.engine.target.verify import VerifyPass
from spectre_runtime.engine.target.widths import Widths
from spectre_runtime.rounds.assembly import Verifier
from spectre_runtime.telemetry.measurements import Costs
from spectre_runtime.worker_spec import TargetSpec, current_spec


class Worker(BaseSpecWorker):
    def __init__(self, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = target_worker.model_runner
        self._device = self.model_runner.device
        self._ranks = get_parallel().tp_group
        spec = current_spec()
        assert isinstance(spec, TargetSpec)
        self._spec = spec
        self.director: Director | None = None  # on rank 0 alone

    def init_cuda_graphs(self) -> None:
        self._widths = Widths(self.model_runner, self._spec)
        self._verify = VerifyPass(self.target_worker, self._widths)

    @torch.no_grad()
    def start(self, scheduler: Any) -> None:
        spec, widths = self._spec, self._widths
        require_plain_kv(scheduler, spec.model)
        costs = spec.costs
        # Saved costs show that this setup has passed. A GPU's graphs are new at every start.
        if costs is None or self._device != "cpu":
            with trial(self.target_worker, widths, self._verify) as sequence:
                sequence.check()
                costs = costs or Costs(verify_ms=sequence.time_passes(self._from_first_rank))
        if self._ranks.rank_in_group == 0:
            vocabulary = self.model_runner.model_config.vocab_size
            device = describe_device(spec.device)
            verifier = Verifier(device, vocabulary, widths.available, widths.ragged, costs)
            self.director = Director(scheduler, spec, verifier)

    def forward_batch_generation(
        self, batch: Any, on_publish: Callable[[torch.Tensor], None] | None = None, **_: Any
    ) -> Any:
        if self._device != "cpu":
            record_stream_for_v2_verify(batch, None, torch.cuda.current_stream())
        result = self._round(batch) if batch.forward_mode.is_decode() else self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def _prefill(self, batch: Any) -> Any:
        if self.director:
            self.director.before_prefill(batch)
        stopwatch = Stopwatch(self._device)
        info = batch.sampling_info
        if info.has_penalties:  # a retracted request comes back with the tokens it had
            no_drafts = torch.empty(len(batch.reqs), 0, dtype=torch.int64, device=self._device)
            info.acc_additive_penalties, info.acc_scaling_penalties = chain_penalties(
                batch.reqs, no_drafts, info.vocab_size, self._device
            )
        result = self.target_worker.forward_batch_generation(batch)
        tokens = self._ranks.broadcast(result.next_token_ids, src=0)
        result.new_seq_lens, result.next_draft_input = batch.seq_lens, Relay(tokens.long())
        if self.director:
            self.director.prefilled(batch, tokens, stopwatch)
        return result

    def _round(self, batch: Any) -> Any:
        planned = self.director.next_round(batch) if self.director else None
        # A reply near its deadline, or a sample, must not come out differently on another rank.
        width, drafts = self._from_first_rank(planned and (planned.width, planned.drafts))
        stopwatch = Stopwatch(self._device)
        chains = self._verify.chains(batch.spec_info.bonus_tokens, drafts, width)
        result = self._verify.run(batch, chains, [1 + len(row) for row in drafts])
        sampled = sample_chains(self.model_runner, batch, result.logits_output, chains, drafts)
        sampled = self._ranks.broadcast(sampled, src=0)
        lengths = run_lengths(chains, sampled)

        result.next_token_ids, result.accept_lens = sampled.flatten(), lengths.to(torch.int32)
        result.speculative_num_draft_tokens = width
        result.new_seq_lens = batch.seq_lens + lengths
        result.next_draft_input = Relay(sampled.gather(1, lengths[:, None] - 1).flatten())
        if self.director and planned:
            self.director.verified(planned, torch.cat([lengths[:, None], sampled], 1), stopwatch)
        return result

    def _from_first_rank(self, value: Any) -> Any:
        return self._ranks.broadcast_object(value, src=0)
