"""Samples every position of a chain as plain decoding would, and accepts while drafts agree.

Drafts have no say in a sample, so each committed token follows the target's own distribution, given
the tokens before it.
"""

from dataclasses import replace
from typing import TypeVar

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask

T = TypeVar("T")

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seed", "logit_bias")


def sample_chains(
    runner: ModelRunner,
    batch: ScheduleBatch,
    output: LogitsProcessorOutput,
    chains: torch.Tensor,
    drafts: list[list[int]],
) -> torch.Tensor:
    """[requests, width] tokens. Logprobs, where asked for, are left in `output`."""
    width = chains.shape[1]
    info = _for_every_position(batch.sampling_info, width)
    if batch.has_grammar:
        info.grammar_mask = build_grammar_vocab_mask(
            reqs=batch.reqs,
            tree=_as_tree(drafts, width),
            sampling_info=info,
            device=runner.device,
            barrier=None,
        )
    info.apply_logits_bias(output.next_token_logits)
    info.grammar_mask = None
    positions = batch.seq_lens[:, None] + torch.arange(width, device=runner.device)
    tokens = runner.sampler(
        output,
        info,
        batch.return_logprob,
        _repeat(batch.top_logprobs_nums, width),
        _repeat(batch.token_ids_logprobs, width),
        positions.flatten(),
    )
    if batch.return_logprob:
        output.next_token_logprobs = output.next_token_logprobs.view(-1, width)
    return tokens.view(-1, width).long()


def run_lengths(chains: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    """For each request, its accepted drafts and the bonus token."""
    return (sampled[:, :-1] == chains[:, 1:]).cumprod(1).sum(1) + 1


def _for_every_position(info: SamplingBatchInfo, width: int) -> SamplingBatchInfo:
    if width == 1:
        return replace(info)
    changes = {
        name: values.repeat_interleave(width, 0)
        for name in _PER_REQUEST
        if (values := getattr(info, name)) is not None
    }
    if info.has_custom_logit_processor:
        # Such a request brings no drafts, so only its first position counts.
        changes["custom_params"] = _repeat(info.custom_params, width)
        changes["custom_logit_processor"] = {
            key: replace(
                entry, rows=[row * width for row in entry.rows], indices=entry.indices * width
            )
            for key, entry in info.custom_logit_processor.items()
        }
    return replace(info, **changes)


def _repeat(values: list[T] | None, times: int) -> list[T] | None:
    return None if values is None else [value for value in values for _ in range(times)]


def _as_tree(drafts: list[list[int]], width: int) -> object:
    """SGLang walks a grammar along a tree. The root's token is committed, and never looked at."""
    tokens = torch.tensor([[0, *row] + [0] * (width - 1 - len(row)) for row in drafts])
    child = torch.tensor([[*range(1, len(row) + 1)] + [-1] * (width - len(row)) for row in drafts])
    return GrammarTree.from_host(child, torch.full_like(child, -1), tokens)
