"""Requests with images, video or audio. Only their prefill reads the media; drafts follow text."""

from collections.abc import Callable

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner

from spectre_runtime.engine.passes.device import to_device
from spectre_runtime.engine.seams import Hooks, Seam


def text_prompt(req: Req, vocab_size: int) -> list[int]:
    """Without the ids that hold a place for media, which mean nothing to any draft source.

    SGLang mostly replaces them with hashes beyond the vocabulary.
    """
    if (media := req.multimodal_inputs) is None:
        return list(req.origin_input_ids)
    placeholders = {media.im_token_id, media.video_token_id, media.audio_token_id}
    return [t for t in req.origin_input_ids if 0 <= t < vocab_size and t not in placeholders]


def _chain_positions(
    _: Callable[..., None],
    forward_batch: ForwardBatch,
    runner: ModelRunner,
    batch: ScheduleBatch,
    seq_positions: torch.Tensor | None = None,
) -> None:
    """M-RoPE gives an image fewer positions than tokens, so the text after it is shifted.

    SGLang's own version needs equal widths, and with an image it waits for the device.
    """
    media = batch.multimodal_inputs
    positions = batch.spec_info.positions if seq_positions is None else seq_positions
    if any(each is not None for each in media):
        equal = [len(positions) // len(media)] * len(media)  # as in all of a head's passes
        widths = getattr(batch.spec_info, "widths", None) or equal
        shifts: list[int] = []
        for each, width in zip(media, widths, strict=True):
            shift = None if each is None else each.mrope_position_delta
            shifts += [0 if shift is None else int(shift)] * width
        positions = positions + to_device(shifts, runner.device)
    forward_batch.mrope_positions = positions.to(torch.int64).repeat(3, 1)


def _decode_positions(
    original: Callable[..., None],
    forward_batch: ForwardBatch,
    runner: ModelRunner,
    batch: ScheduleBatch,
) -> None:
    """SGLang's own version needs the lengths on the host."""
    _chain_positions(original, forward_batch, runner, batch, forward_batch.positions)


HOOKS: Hooks = {
    Seam.VERIFY_MROPE_POSITIONS: _chain_positions,
    Seam.DECODE_MROPE_POSITIONS: _decode_positions,
}
