"""Linear layers on torch's packed kernels. Each takes and gives float32 activations."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from spectre_runtime.engine.startup.fatal import fatal
from spectre_runtime.worker_spec import CpuKernel

Linear = Callable[[torch.Tensor], torch.Tensor]


class Packed(NamedTuple):
    multiply: Linear
    unpack: Callable[[], torch.Tensor]  # the weights, as rounded for the kernel


Packer = Callable[[torch.Tensor], Packed]

# FBGEMM reads the weights once for each group of this many tokens.
_GROUP_TOKENS = 14 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
_STRIP_OUTPUTS = 1024  # a strip's block of weights is then 1 MiB
_OPENMP = ctypes.CDLL(None)


def _direct(operator: Any) -> Callable[..., torch.Tensor]:
    """torch's usual call looks for overrides on packed weights, at a fifth of a draft step."""
    return partial(torch._C._dispatch_call_boxed, operator.default._handle)


def pack_fp16(weight: torch.Tensor) -> Packed:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    multiply = _direct(torch.ops.quantized.linear_dynamic_fp16)
    return Packed(
        _in_strips(lambda activations: multiply(activations, packed), len(weight)),
        lambda: torch.ops.quantized.linear_unpack_fp16(packed)[0],
    )


def _in_strips(multiply: Linear, outputs: int) -> Linear:
    """Makes every group of tokens after the first find the weights in the cache.

    torch cuts a product into one strip of outputs for each thread that OpenMP is asked for. Under
    OMP_THREAD_LIMIT no more threads start, so asking for more only makes the strips narrower.
    """
    if not hasattr(_OPENMP, "omp_get_thread_limit"):
        return multiply
    limit = _OPENMP.omp_get_thread_limit()
    strips = outputs // (_STRIP_OUTPUTS * limit) * limit
    if strips <= limit:
        return multiply

    def multiply_in_strips(activations: torch.Tensor) -> torch.Tensor:
        if len(activations) <= _GROUP_TOKENS:
            return multiply(activations)
        threads = torch.get_num_threads()
        _OPENMP.omp_set_num_threads(strips)
        try:
            return multiply(activations)
        finally:
            _OPENMP.omp_set_num_threads(threads)

    return multiply_in_strips


def pack_bf16(weight: torch.Tensor) -> Packed:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 4)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return Packed(
        lambda activations: multiply(activations.bfloat16(), packed, None, "none", [], "").float(),
        packed.to_dense,
    )


def pack_int8(weight: torch.Tensor) -> Linear:
    """Lossy: weights and activations are both rounded. Overwrites `weight`."""
    steps = largest_magnitudes(weight, 1).clamp(min=1e-12) / 127
    # torch.quantize_per_channel takes three times as long, which a start would wait for.
    levels = weight.div_(steps[:, None]).round_().to(torch.int8)
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    rounded = torch._make_per_channel_quantized_tensor(levels, steps.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(rounded, None)
    multiply = _direct(torch.ops.quantized.linear_dynamic)
    # Seven bits for activations, since AVX2's sums of products would saturate with eight.
    return lambda activations: multiply(activations, packed, True)


def largest_magnitudes(values: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.maximum(values.amax(dim), -values.amin(dim))  # abs would copy them all


def has_fbgemm() -> bool:
    vectors = torch.backends.cpu.get_cpu_capability()
    return "fbgemm" in torch.backends.quantized.supported_engines and vectors.startswith("AVX")


def choose_packer(wanted: CpuKernel) -> Packer | None:
    """None keeps SGLang's stock layers.

    FBGEMM comes first even where bfloat16 is quicker on wide passes: its activations stay in
    float32, so the width of a pass practically never flips a token.
    """
    available: dict[str, Packer | None] = {}
    if has_fbgemm():
        available["fp16"] = pack_fp16
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        available["bf16"] = pack_bf16
    available["stock"] = None
    if wanted == "auto":
        return next(iter(available.values()))
    if wanted not in available:
        fatal(f"this CPU lacks the {wanted} kernel. Choose {' or '.join(available)}.")
    return available[wanted]
