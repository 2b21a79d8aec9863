"""Linear layers on torch's packed kernels. Each takes and gives float32 activations."""

from collections.abc import Callable

import torch

from spectre_runtime.engine.fatal import fatal
from spectre_runtime.worker_spec import CpuKernel

Linear = Callable[[torch.Tensor], torch.Tensor]
Packer = Callable[[torch.Tensor], Linear]


def pack_fp16(weight: torch.Tensor) -> Linear:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    # The bound kernel itself: its Python wrapper searches every call's arguments for fakes.
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
    return lambda activations: multiply(activations, packed)


def pack_bf16(weight: torch.Tensor) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 4)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda activations: multiply(
        activations.bfloat16(), packed, None, "none", [], ""
    ).float()


def pack_int8(weight: torch.Tensor) -> Linear:
    """Lossy: weights and activations are both rounded."""
    steps = weight.abs().amax(1).clamp(min=1e-12).double() / 127
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    rounded = torch.quantize_per_channel(weight, steps, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(rounded, None)
    multiply = torch.ops.quantized.linear_dynamic.default._op
    # Seven bits for activations, since AVX2's sums of products would saturate with eight.
    return lambda activations: multiply(activations, packed, True)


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
        fatal(f"this processor lacks the {wanted} kernel. Choose {' or '.join(available)}.")
    return available[wanted]
