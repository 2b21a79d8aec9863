"""Forward passes that belong to no scheduled request: draft steps, self-checks and timings."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)

from spectre_runtime.engine.device import to_device


def private_batch(runner: Any, rows: Sequence[int], lengths: Sequence[int]) -> Any:
    """A batch over these rows of the request table, which the caller gives a mode and inputs."""
    seq_lens = to_device(lengths, runner.device)
    return ScheduleBatch(
        reqs=[],
        model_config=runner.model_config,
        req_to_token_pool=runner.req_to_token_pool,
        spec_algorithm=runner.spec_algorithm,
        device=runner.device,
        req_pool_indices=to_device(rows, runner.device),
        req_pool_indices_cpu=torch.tensor(rows),
        seq_lens=seq_lens,
        orig_seq_lens=seq_lens.to(torch.int32),
        seq_lens_cpu=torch.tensor(lengths),
        seq_lens_sum=sum(lengths),
    )


def decode(
    runner: Any, rows: Sequence[int], lengths: Sequence[int], tokens: torch.Tensor
) -> torch.Tensor:
    """Logits after each token, which stands last in its `lengths`. A row may repeat."""
    batch = private_batch(runner, rows, lengths)
    batch.forward_mode, batch.input_ids = ForwardMode.DECODE, tokens
    table = runner.req_to_token_pool.req_to_token
    batch.out_cache_loc = table[batch.req_pool_indices, batch.seq_lens - 1].long()
    return _forward(runner, batch)


def extend(
    runner: Any, rows: Sequence[int], cached: Sequence[int], tokens: Sequence[Sequence[int]]
) -> torch.Tensor:
    """Logits after the last of each row's new tokens."""
    lengths = [held + len(new) for held, new in zip(cached, tokens, strict=True)]
    batch = private_batch(runner, rows, lengths)
    batch.forward_mode, batch.is_extend_in_batch = ForwardMode.EXTEND, True
    batch.input_ids = to_device([token for new in tokens for token in new], runner.device)
    table = runner.req_to_token_pool.req_to_token
    spans = zip(rows, cached, lengths, strict=True)
    batch.out_cache_loc = torch.cat([table[row, start:end] for row, start, end in spans]).long()
    batch.prefix_lens, batch.extend_lens = list(cached), [len(new) for new in tokens]
    batch.extend_logprob_start_lens = batch.extend_lens
    batch.extend_num_tokens = len(batch.input_ids)
    return _forward(runner, batch)


def _forward(runner: Any, batch: Any) -> torch.Tensor:
    # Going through ForwardBatch.init_new and the runner is what lets decode graphs replay.
    forward_batch = ForwardBatch.init_new(
        batch,
        runner,
        capture_hidden_mode=CaptureHiddenMode.NULL,
        return_hidden_states_before_norm=False,
    )
    return runner.forward(forward_batch).logits_output.next_token_logits
