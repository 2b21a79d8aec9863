"""Penalties in rounds, from counts that stay on the device, so that no round waits for tokens."""

from collections.abc import Sequence

import torch

from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.sglang_api.batch_types import ScheduleBatch
from spectre_runtime.engine.sglang_api.request_types import Req
from spectre_runtime.engine.target.penalties import stop_tokens


class RunningPenalties:
    """Counts cover a request's output up to its last token, which is the first of its chain."""

    def __init__(self, vocab_size: int, device: str) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._reqs: Sequence[Req | None] = ()
        self._counts = torch.zeros(0, vocab_size, device=device)
        self._outputs_at_prefill: dict[int, list[int]] = {}  # by row; a retracted request has some

    def prefilled(self, batch: ScheduleBatch) -> None:
        for row, req in zip(batch.req_pool_indices_cpu.tolist(), batch.reqs, strict=True):
            self._outputs_at_prefill[row] = list(req.output_ids)
        if self._reqs:
            returning = set(batch.reqs)
            self._reqs = [None if req in returning else req for req in self._reqs]

    def forget(self) -> None:
        """For a batch in which no request is penalised."""
        if self._reqs:
            self._reqs, self._counts = (), self._counts.new_zeros(0, self._vocab_size)

    def apply(self, batch: ScheduleBatch, logits: torch.Tensor, chains: torch.Tensor) -> None:
        """At every position of each chain, as if its drafts had been committed one by one."""
        if batch.reqs != self._reqs:
            self._rebuild_for(batch)
        tokens, width = chains.clamp(min=0), chains.shape[1]
        logits = logits.unflatten(0, chains.shape)
        # Only a chain's own tokens have another count at each position.
        own = tokens[:, None].expand(-1, width, -1)
        repeats = (tokens[:, :, None] == own).cumsum(1)
        of_own = logits.gather(2, own)
        self._penalise(of_own, self._counts.gather(1, tokens)[:, None] + repeats)
        self._penalise(logits, self._counts[:, None])
        logits.scatter_(2, own, of_own)
        if self._banned_stops is not None:
            rows, stops, min_lengths = self._banned_stops
            lengths = batch.seq_lens[rows, None] + torch.arange(1, width + 1, device=self._device)
            allowed = logits[rows, :, stops]
            logits[rows, :, stops] = allowed.masked_fill_(
                lengths < min_lengths[:, None], -torch.inf
            )

    def commit(self, chains: torch.Tensor, run_lengths: torch.Tensor) -> None:
        kept = torch.arange(chains.shape[1], device=self._device) < run_lengths[:, None]
        self._counts.scatter_add_(1, chains.clamp(min=0), kept.float())

    def _penalise(self, logits: torch.Tensor, counts: torch.Tensor) -> None:
        frequency, presence, repetition = self._settings
        seen = counts > 0
        logits.sub_((counts * frequency).add_(seen * presence))
        if self._has_repetition_penalty:
            scales = torch.where(seen, repetition, 1.0)
            logits.copy_(torch.where(logits < 0, logits * scales, logits / scales))

    def _rebuild_for(self, batch: ScheduleBatch) -> None:
        """Requests have joined or left the batch."""
        device, before = self._device, {req: place for place, req in enumerate(self._reqs)}
        counts = torch.zeros(len(batch.reqs), self._vocab_size, device=device)
        if moves := [(new, before[req]) for new, req in enumerate(batch.reqs) if req in before]:
            places, sources = to_device(moves, device).unbind(1)
            counts[places] = self._counts[sources]
        for place, row in enumerate(batch.req_pool_indices_cpu.tolist()):
            if output := self._outputs_at_prefill.pop(row, None):
                ones = torch.ones(len(output), device=device)
                counts[place].index_add_(0, to_device(output, device), ones)
        self._reqs, self._counts = list(batch.reqs), counts

        params = [req.sampling_params for req in batch.reqs]
        settings = [(p.frequency_penalty, p.presence_penalty, p.repetition_penalty) for p in params]
        self._settings = to_device(settings, device, torch.float32)[:, None, None].unbind(3)
        self._has_repetition_penalty = any(p.repetition_penalty != 1 for p in params)
        early = [
            (place, token, len(req.origin_input_ids) + req.sampling_params.min_new_tokens)
            for place, req in enumerate(batch.reqs)
            if len(req.output_ids) < req.sampling_params.min_new_tokens
            for token in stop_tokens(req)
            if 0 <= token < self._vocab_size
        ]
        self._banned_stops = to_device(early, device).unbind(1) if early else None
