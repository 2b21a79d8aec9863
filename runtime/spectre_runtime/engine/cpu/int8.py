"""A second copy of a drafter's weights, mostly in 8 bits, for draft steps alone.

A step streams every weight once, so half the bytes take about half the time. Drafts are only
hints, and the drafter's own users keep the model as it was loaded.
"""

import logging
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from torch.nn.functional import linear, scaled_dot_product_attention

from spectre_runtime.engine.cpu.attention import CpuAttention
from spectre_runtime.engine.cpu.decoder import Attend, Decoder, fits_decoder
from spectre_runtime.engine.cpu.kernels import Linear, has_fbgemm, largest_magnitudes, pack_int8
from spectre_runtime.engine.cpu.tokenizer import served_tokenizer

# Smaller weights stay in the CPU's caches, where 8 bits gain nothing.
_MIN_PARAMETERS = 20_000_000
# Model-written, with prose, sums and code, so that it shows which activations run high.
_CALIBRATION_TEXT = (
    "The river runs through the town. In 1904 it rose by 3.5 m, so 12 * 7 = 84 homes were moved."
    "\n\ndef area(width, height):\n    return width * height\n\nWhat should I cook?\n1. **Soup**"
)
_SINK_TOKENS = 4  # a context's first activations are huge, and no draft step computes them
_MAX_SHIFTED_PROBABILITY = 0.15

logger = logging.getLogger(__name__)


class Int8Model:
    def __init__(self, model: Any, input_peaks: dict[LinearBase, torch.Tensor]) -> None:
        # Their inputs have spikes that rounding would lose, and they are a fifth of the weights.
        kept = {layer.mlp.down_proj for layer in model.model.layers}

        def multiplier(module: LinearBase) -> Linear:
            if module in kept:
                # Looked up at each call, so that it is the model's own layer once that is packed.
                return lambda inputs: module.quant_method.apply(module, inputs)
            return _smoothed(module.weight.data, input_peaks[module])

        self._decoder = Decoder(model, multiplier)
        self._head = multiplier(model.lm_head)

    def logits(self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        return self._head(self._decoder(tokens, positions, attend))

    @torch.inference_mode()
    def decode(
        self, attention: CpuAttention, rows: list[int], lengths: list[int], tokens: torch.Tensor
    ) -> torch.Tensor:
        """As `batches.decode`, which would go through the model as it was loaded."""
        cached = [length - 1 for length in lengths]
        positions = torch.tensor(cached)
        slots = attention.req_to_token_pool.req_to_token[torch.tensor(rows), positions].long()
        attention.prepare(rows, cached, [1] * len(rows), slots)
        return self.logits(tokens, positions, attention.attend)


@torch.no_grad()
def int8_copy(model: Any) -> Int8Model | None:
    """Call before the model is packed. None where it would not be quicker, or not as good."""
    if not (has_fbgemm() and fits_decoder(model, UnquantizedLinearMethod)):
        return None
    if sum(weight.numel() for weight in model.parameters()) < _MIN_PARAMETERS:
        return None
    peaks: dict[LinearBase, torch.Tensor] = {}

    def watched(module: LinearBase, inputs: torch.Tensor) -> torch.Tensor:
        peaks[module] = largest_magnitudes(inputs[_SINK_TOKENS:], 0)
        return linear(inputs, module.weight)

    tokens = torch.tensor(served_tokenizer().encode(_CALIBRATION_TEXT))
    positions, attend = torch.arange(len(tokens)), _CalibrationAttention()
    original = Decoder(model, lambda module: partial(watched, module))
    expected = watched(model.lm_head, original(tokens, positions, attend))[_SINK_TOKENS:]

    copy = Int8Model(model, peaks)
    actual = copy.logits(tokens[_SINK_TOKENS:], positions[_SINK_TOKENS:], attend)
    shifted = float((actual.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean() / 2)
    is_close = shifted <= _MAX_SHIFTED_PROBABILITY
    logger.info(
        "8-bit weights shift %.0f%% of this model's probability, so drafts %s them.",
        100 * shifted,
        "use" if is_close else "do without",
    )
    return copy if is_close else None


def _smoothed(weight: torch.Tensor, input_peaks: torch.Tensor) -> Linear:
    """The kernel has one scale for all inputs, so large channels' scale moves into the weights.

    This is SmoothQuant (arXiv 2211.10438) at α = 0.5.
    """
    peaks = input_peaks.clamp(min=max(float(input_peaks.median()) / 2, 1e-6))
    scales = (largest_magnitudes(weight, 0).clamp(min=1e-6) / peaks).sqrt()
    multiply = pack_int8(weight / scales)
    return lambda inputs: multiply(inputs * scales)


class _CalibrationAttention:
    """One sequence with no KV pool. A later pass over its end keeps the KV of its start."""

    def __init__(self) -> None:
        self._kv: dict[RadixAttention, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: RadixAttention
    ) -> torch.Tensor:
        keys, values = self._kv.setdefault(layer, (k.clone(), v.clone()))
        held = len(keys) - len(q)
        keys[held:], values[held:] = k, v
        seen = torch.ones(len(q), len(keys), dtype=torch.bool).tril(held)
        q, k, v = (tensor.transpose(0, 1) for tensor in (q, keys, values))
        mixed = scaled_dot_product_attention(q, k, v, seen, scale=layer.scaling, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)
