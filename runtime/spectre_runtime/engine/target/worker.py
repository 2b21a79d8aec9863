"""The speculative worker that SGLang's scheduler calls for every batch, on every rank."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.overlap_utils import decide_needs_cpu_seq_lens
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_utils import (
    prepare_mamba_track_for_verify,
    record_stream_for_v2_verify,
)

from spectre_runtime.engine.passes.device import Stopwatch, describe_device
from spectre_runtime.engine.passes.graphs import has_graphs
from spectre_runtime.engine.passes.pools import is_recurrent
from spectre_runtime.engine.sglang_api.hook_registry import install_hooks
from spectre_runtime.engine.target import flashinfer_window, recurrent
from spectre_runtime.engine.target.algorithm import NextRoundInput
from spectre_runtime.engine.target.host_seq_lens import HostSeqLens
from spectre_runtime.engine.target.late_drafts import before_replay
from spectre_runtime.engine.target.penalties import RunningPenalties
from spectre_runtime.engine.target.recurrent import RecurrentStates
from spectre_runtime.engine.target.sampling import run_lengths, sample_chains
from spectre_runtime.engine.target.scheduler_bridge import SchedulerBridge
from spectre_runtime.engine.target.startup_check import run_startup_checks
from spectre_runtime.engine.target.verify import LaunchedPass, VerifyPass
from spectre_runtime.engine.target.width_backends import WidthBackends
from spectre_runtime.spec.assembly import TargetCapabilities
from spectre_runtime.spec.round import Round
from spectre_runtime.worker_spec import TargetSpec, current_spec


class SpeculativeWorker(BaseSpecWorker):
    def __init__(self, target_worker: TpModelWorker, **_: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = target_worker.model_runner
        self._device = self.model_runner.device
        self._ranks = get_parallel().tp_group
        spec = current_spec()
        assert isinstance(spec, TargetSpec)
        self._spec = spec
        self._penalties = RunningPenalties(self.model_runner.model_config.vocab_size, self._device)
        self._host_seq_lens: HostSeqLens | None = None
        self._prepares_ahead = False
        self._states: RecurrentStates | None = None
        if is_recurrent(self.model_runner.model_config):
            install_hooks(recurrent.HOOKS)  # only here, since their modules take long to import
        if self._device == "cuda" and self.model_runner.sliding_window_size is not None:
            install_hooks(flashinfer_window.HOOKS)
        self.bridge: SchedulerBridge | None = None  # on rank 0 alone

    def clear_cache_pool(self) -> None:
        """SGLang calls this once it has flushed the prefix cache."""
        if self.bridge:
            self.bridge.flush()

    def init_cuda_graphs(self) -> None:
        self._backends = WidthBackends(self.model_runner, self._spec)
        self._verify = VerifyPass(self.target_worker, self._backends)
        if is_recurrent(self.model_runner.model_config):
            self._states = RecurrentStates(self.target_worker, self._backends)

    @torch.no_grad()
    def start(self, scheduler: Scheduler) -> None:
        spec, backends, runner = self._spec, self._backends, self.model_runner
        if scheduler.enable_overlap and decide_needs_cpu_seq_lens([runner.attn_backend]):
            self._host_seq_lens = HostSeqLens(self._device)
        costs, self._prepares_ahead, fallbacks = run_startup_checks(
            self.target_worker, backends, self._verify, self._states, spec
        )
        if self._ranks.rank_in_group == 0:
            capabilities = TargetCapabilities(
                describe_device(spec.device),
                runner.model_config.vocab_size,
                backends.widths,
                backends.ragged,
                costs,
                has_graphs(runner),
                fallbacks,
            )
            self.bridge = SchedulerBridge(scheduler, spec, capabilities)

    def forward_batch_generation(
        self,
        batch: ScheduleBatch,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        **_: Any,
    ) -> GenerationBatchResult:
        if self._device != "cpu":
            record_stream_for_v2_verify(batch, None, torch.cuda.current_stream())
        result = self._round(batch) if batch.forward_mode.is_decode() else self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def _prefill(self, batch: ScheduleBatch) -> GenerationBatchResult:
        if self.bridge:
            self.bridge.before_prefill(batch)
        stopwatch = Stopwatch(self._device)
        self._penalties.prefilled(batch)
        if self._host_seq_lens:
            self._host_seq_lens.prefilled(batch)
        result = self.target_worker.forward_batch_generation(batch)
        tokens = self._ranks.broadcast(result.next_token_ids, src=0)
        result.new_seq_lens, result.next_draft_input = batch.seq_lens, NextRoundInput(tokens.long())
        if self.bridge:
            self.bridge.prefilled(batch, tokens, stopwatch)
        return result

    def _round(self, batch: ScheduleBatch) -> GenerationBatchResult:
        planned = self._plan(batch)
        # Rank 0 decides, since ranks could disagree on whether a reply met its deadline.
        width, drafts = self._from_first_rank(
            planned and (planned.width, None if planned.prepared_ahead else planned.drafts)
        )
        if self._host_seq_lens:
            batch.seq_lens_cpu = self._host_seq_lens.for_batch(batch)
        if self._states:
            prepare_mamba_track_for_verify(batch)
        last_tokens = batch.spec_info.bonus_tokens
        if drafts is None:
            launched = self._verify.launch_ahead(
                batch, last_tokens, width, lambda: self._late_drafts(planned)
            )
        else:
            with before_replay(self._host_seq_lens.plan_uploaded if self._host_seq_lens else None):
                launched = self._verify.launch(batch, last_tokens, width, drafts)
        if self.bridge and planned:
            self.bridge.launched(planned)

        result = launched.result
        sampled, lengths = self._sample(batch, launched)
        result.next_token_ids, result.accept_lens = sampled.flatten(), lengths.to(torch.int32)
        result.speculative_num_draft_tokens, result.spectre_drafts = width, launched.drafts
        result.new_seq_lens = batch.seq_lens + lengths
        result.next_draft_input = NextRoundInput(sampled.gather(1, lengths[:, None] - 1).flatten())
        if self._host_seq_lens:
            self._host_seq_lens.verified(batch, width, result.new_seq_lens)
        if self.bridge and planned:
            runs = torch.cat([lengths[:, None], sampled], 1)
            self.bridge.verified(planned, runs, launched.stopwatch)
        if self._states:
            self._states.commit(batch, result.accept_lens, width)
        return result

    def _plan(self, batch: ScheduleBatch) -> Round | None:
        if not self.bridge:
            return None
        # A backend that plans on the host cannot prepare a pass before the last one has ended.
        return self.bridge.next_round(
            batch,
            lambda width: self._prepares_ahead and self._backends.has_graph(width, len(batch.reqs)),
            asks_first=self._host_seq_lens is not None,
        )

    def _late_drafts(self, planned: Round | None) -> list[list[int]]:
        if self.bridge and planned:
            self.bridge.gather_drafts(planned)
        return self._from_first_rank(planned and planned.drafts)

    def _sample(
        self, batch: ScheduleBatch, launched: LaunchedPass
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Every position's token, and how many of them each request commits."""
        output, chains = launched.result.logits_output, launched.chains
        penalised = batch.sampling_info.has_penalties
        if penalised:
            self._penalties.apply(batch, output.next_token_logits, chains)
        sampled = sample_chains(self.model_runner, batch, output, chains, launched.drafts)
        sampled = self._ranks.broadcast(sampled, src=0)
        lengths = run_lengths(chains, sampled)
        if penalised:
            self._penalties.commit(chains, lengths)
        else:
            self._penalties.forget()
        return sampled, lengths

    def _from_first_rank(self, value: Any) -> Any:
        return self._ranks.broadcast_object(value, src=0)
