"""Penalties from the tokens that the host knows. A prefill uses them; rounds keep running counts.

SGLang's penalizers take one token a step and cannot take one back, so their state is not used.
"""

from collections.abc import Collection, Sequence

import torch

from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.sglang_api.request_types import Req


def is_penalised(req: Req) -> bool:
    params = req.sampling_params
    return bool(
        params.frequency_penalty
        or params.presence_penalty
        or params.repetition_penalty != 1
        or len(req.output_ids) < params.min_new_tokens
    )


def chain_penalties(
    reqs: Sequence[Req], drafts: torch.Tensor, vocab_size: int, device: str
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """What to add to the logits and what to scale them by, each [requests × width, vocab_size].

    Every request's `output_ids` must be up to date. `drafts` is [requests, width − 1].
    """
    rows = [row for row, req in enumerate(reqs) if is_penalised(req)]
    if not rows:
        return None, None
    chosen, index = [reqs[row] for row in rows], to_device(rows, device)
    width = drafts.shape[1] + 1
    counts = _counts(chosen, drafts[index].clamp(min=0), vocab_size, device)

    def setting(name: str) -> torch.Tensor:
        values = [getattr(req.sampling_params, name) for req in chosen]
        return to_device(values, device, torch.float32)[:, None, None]

    def for_all_rows(values: torch.Tensor, neutral: float) -> torch.Tensor:
        whole = torch.full((len(reqs), width, vocab_size), neutral, device=device)
        return whole.index_copy_(0, index, values).view(-1, vocab_size)

    seen = counts > 0
    added = -(counts * setting("frequency_penalty") + seen * setting("presence_penalty"))
    early = [
        (row, position, token)
        for row, req in enumerate(chosen)
        for position in range(min(width, req.sampling_params.min_new_tokens - len(req.output_ids)))
        for token in stop_tokens(req)
        if 0 <= token < vocab_size
    ]
    if early:
        added[to_device(early, device).unbind(1)] = -torch.inf
    if all(req.sampling_params.repetition_penalty == 1 for req in chosen):
        return for_all_rows(added, 0.0), None
    scales = torch.where(seen, setting("repetition_penalty"), 1.0)
    return for_all_rows(added, 0.0), for_all_rows(scales, 1.0)


def _counts(
    reqs: Sequence[Req], drafts: torch.Tensor, vocab_size: int, device: str
) -> torch.Tensor:
    """How often each token has been output before each position."""
    counts = torch.zeros(len(reqs), drafts.shape[1] + 1, vocab_size, device=device)
    for row, req in enumerate(reqs):
        output = to_device(req.output_ids, device)
        counts[row, 0].index_add_(0, output, torch.ones(len(output), device=device))
    counts[:, 1:].scatter_(2, drafts[:, :, None], 1.0)
    return counts.cumsum_(1)


def stop_tokens(req: Req) -> set[int]:
    groups: list[Collection[int | None] | None] = [
        req.sampling_params.stop_token_ids,
        req.eos_token_ids,
    ]
    if req.tokenizer is not None:
        groups += [req.tokenizer.additional_stop_token_ids, [req.tokenizer.eos_token_id]]
    return {token for group in groups for token in group or () if token is not None}
