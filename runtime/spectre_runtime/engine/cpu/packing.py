"""Swaps a loaded model's linear layers for packed ones, and back."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.runtime_context import get_lora

from spectre_runtime.engine.cpu.kernels import Packed, choose_packer
from spectre_runtime.worker_spec import current_spec


class PackedMethod:
    """Stands in for a layer's quantisation method."""

    def __init__(self, packed: Packed, stock: object) -> None:
        self.multiply, self.unpack = packed
        self.stock = stock

    def apply(
        self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        output = self.multiply(x.float())
        return (output if bias is None else output.add_(bias)).to(x.dtype)


class _PackedHead(torch.nn.Module):
    """A module of its own, since a tied head is the embedding table too."""

    def __init__(self, head: LinearBase, packed: Packed) -> None:
        super().__init__()
        self.weight, self.quant_method = head.weight, PackedMethod(packed, stock=head)


def pack_model(model: Any) -> None:
    spec = current_spec()
    pack = choose_packer(spec.cpu_kernel if spec else "auto")
    if pack is None:
        return

    def pack_layer(layer: LinearBase) -> None:
        layer.quant_method = PackedMethod(pack(layer.weight.data), layer.quant_method)
        layer.weight.data = layer.weight.data.new_empty(0, layer.weight.shape[1])

    def pack_head() -> None:
        head: Any = getattr(model, "lm_head", None)
        # An adapter's head reads the stock weights, and Gemma's head is a plain torch embedding.
        is_stock = type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod
        if is_stock and not get_lora().enable_lora:
            model.lm_head = _PackedHead(head, pack(head.weight.data))

    # SGLang reads the weights of convolutions and one-output gates itself.
    linear = (m for m in model.modules() if isinstance(m, LinearBase))
    stock = (layer for layer in linear if type(layer.quant_method) is UnquantizedLinearMethod)
    layers = [layer for layer in stock if layer.weight.dim() == 2 and len(layer.weight) > 1]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing itself uses one core
        largest = pool.submit(pack_head)
        list(pool.map(pack_layer, layers))
        largest.result()
    # The C library would keep the memory of the weights that were just dropped.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def unpack_model(model: Any) -> None:
    if isinstance(getattr(model, "lm_head", None), _PackedHead):
        model.lm_head = model.lm_head.quant_method.stock
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod):
            layer.weight.data = method.unpack().to(layer.weight.dtype).contiguous()
            layer.quant_method = method.stock
