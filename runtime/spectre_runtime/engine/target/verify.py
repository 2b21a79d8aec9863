"""The verification pass: each request's last token and its drafts, in one forward pass."""

from itertools import accumulate
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from spectre_runtime.engine.device import to_device
from spectre_runtime.engine.target.algorithm import ChainInput
from spectre_runtime.engine.target.widths import Widths

PADDING = -1  # equals no sampled token


class VerifyPass:
    def __init__(self, worker: Any, widths: Widths) -> None:
        self._worker = worker
        self._widths = widths
        self._device = worker.model_runner.device
        self._last_position = worker.model_runner.model_config.context_len - 1

    def chains(
        self, last_tokens: torch.Tensor, drafts: list[list[int]], width: int
    ) -> torch.Tensor:
        """[requests, width]: the last committed token, then drafts, then padding."""
        if width == 1:
            return last_tokens[:, None]
        padded = [row + [PADDING] * (width - 1 - len(row)) for row in drafts]
        return torch.cat([last_tokens[:, None], to_device(padded, self._device)], 1)

    def run(self, batch: Any, chains: torch.Tensor, lengths: list[int]) -> Any:
        """SGLang's result, with a row of logits for every cell of `chains`.

        The KV slots are in the request table already, past each request's length. Accepted tokens
        are a prefix of the chain, so nothing has to move afterwards.
        """
        width = chains.shape[1]
        positions = batch.seq_lens[:, None] + torch.arange(width, device=self._device)
        table = batch.req_to_token_pool.req_to_token
        slots = table[batch.req_pool_indices[:, None], positions].long()
        inputs = [chains.clamp(min=0), positions.clamp(max=self._last_position), slots]
        skips_padding = self._widths.ragged and min(lengths) < width
        real = chains != PADDING
        tokens, positions, slots = (x[real] if skips_padding else x.flatten() for x in inputs)

        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids, batch.out_cache_loc = tokens, slots
        batch.spec_info = ChainInput(width, tokens, positions, lengths if skips_padding else None)
        if batch.seq_lens_cpu is not None:
            # Backends that plan on the host take a DFlash input's lengths to include the chain.
            batch.seq_lens_cpu = batch.seq_lens_cpu + width
            batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        with self._widths.use(width):
            result = self._worker.forward_batch_generation(batch, is_verify=True)
        if skips_padding:
            _restore_padding(result.logits_output, lengths, width)
        return result


def _restore_padding(output: Any, lengths: list[int], width: int) -> None:
    spans = zip(accumulate(lengths), lengths, strict=True)
    rows = torch.tensor([min(end - n + i, end - 1) for end, n in spans for i in range(width)])
    output.next_token_logits = output.next_token_logits[rows]
    if output.hidden_states is not None:
        output.hidden_states = output.hidden_states[rows]
