"""Penalties in rounds, from counts that stay on the device, so that no round waits for tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from spectre_runtime.engine.device import to_device
from spectre_runtime.engine.target.penalties import stop_tokens


class RunningPenalties:
    """Counts cover a request's output up to its last token, which is the first of its chain."""

    def __init__(self, vocabulary: int, device: str) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self._reqs: Sequence[Any] = ()
        self._counts = torch.zeros(0, vocabulary, device=device)
        self._outputs_at_prefill: dict[int, list[int]] = {}  # by row; a retracted request has some

    def prefilled(self, batch: Any) -> None:
        for row, req in zip(batch.req_pool_indices_cpu.tolist(), batch.reqs, strict=True):
            self._outputs_at_prefill[row] = list(req.output_ids)
        if self._reqs:
            returning = set(batch.reqs)
            self._reqs = [None if req in returning else req for req in self._reqs]

    def forget(self) -> None:
        """For a batch in which no request is penalised."""
        if self._reqs:
            self._reqs, self._counts = (), self._counts.new_zeros(0, self._vocabulary)

    def apply(self, batch: Any, logits: torch.Tensor, chains: torch.Tensor) -> None:
        """At every position of each chain, as if its drafts had been committed one by one."""
        if batch.reqs != self._reqs:
            self._follow(batch)
        tokens, width = chains.clamp(min=0), chains.shape[1]
        logits = logits.unflatten(0, chains.shape)
        # Only a chain's own tokens have another count at each position.
        own = tokens[:, None].expand(-1, width, -1)
        repeats = (tokens[:, :, None] == own).cumsum(1)
        of_own = logits.gather(2, own)
        self._penalise(of_own, self._counts.gather(1, tokens)[:, None] + repeats)
        self._penalise(logits, self._counts[:, None])
        logits.scatter_(2, own, of_own)
        if self._too_early is not None:
            rows, stops, shortest = self._too_early
            lengths = batch.seq_lens[rows, None] + torch.arange(1, width + 1, device=self._device)
            allowed = logits[rows, :, stops]
            logits[rows, :, stops] = allowed.masked_fill_(lengths < shortest[:, None], -torch.inf)

    def commit(self, chains: torch.Tensor, run_lengths: torch.Tensor) -> None:
        kept = torch.arange(chains.shape[1], device=self._device) < run_lengths[:, None]
        self._counts.scatter_add_(1, chains.clamp(min=0), kept.float())

    def _penalise(self, logits: torch.Tensor, counts: torch.Tensor) -> None:
        frequency, presence, repetition = self._settings
        seen = counts > 0
        logits.sub_((counts * frequency).add_(seen * presence))
        if self._scales:
            scales = torch.where(seen, repetition, 1.0)
            logits.copy_(torch.where(logits < 0, logits * scales, logits / scales))

    def _follow(self, batch: Any) -> None:
        """Requests have joined or left the batch."""
        device, before = self._device, {req: place for place, req in enumerate(self._reqs)}
        counts = torch.zeros(len(batch.reqs), self._vocabulary, device=device)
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
        self._scales = any(p.repetition_penalty != 1 for p in params)
        early = [
            (place, token, len(req.origin_input_ids) + req.sampling_params.min_new_tokens)
            for place, req in enumerate(batch.reqs)
            if len(req.output_ids) < req.sampling_params.min_new_tokens
            for token in stop_tokens(req)
            if 0 <= token < self._vocabulary
        ]
        self._too_early = to_device(early, device).unbind(1) if early else None
