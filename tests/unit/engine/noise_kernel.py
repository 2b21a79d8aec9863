"""What can be checked of the sampling kernel without a GPU. test_noise.py runs it."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from spectre_runtime.engine.noise import kernel
from spectre_runtime.engine.noise.host import TOP_K, HostNoise, likeliest_tokens
from spectre_runtime.request import Sampling

SIZE, ALL = 1000, 1 << 30
SETTINGS = [
    None,
    Sampling((1 << 53) - 1, 1.0, ALL, 1.0, 0.0),
    Sampling(1, 0.6, 20, 0.95, 0.0, start=70_000),
    Sampling(2, 1e9, 2, 1.0, 0.0),
    Sampling(3, 1e-5, ALL, 0.9, 0.0),
    Sampling(4, 3.0, ALL, 1e-6, 0.0),
    Sampling(5, 2.0, 50, 0.7, 0.1, start=-3),
]


def draws():
    """In several blocks, of which the last is short."""
    kernel._MAX_BLOCK = 256
    torch.manual_seed(0)
    rows = torch.arange(len(SETTINGS))
    logits, ids = 3 * torch.randn(len(rows), SIZE + 8), torch.randperm(9 * SIZE)[:SIZE]
    logits = logits.masked_fill(torch.rand(logits.shape) < 0.3, -torch.inf)[:, :SIZE]
    temperatures = torch.tensor([[own.temperature if own else 1] for own in SETTINGS])
    # At the highest, probabilities tie where logits do not.
    probs = (logits / temperatures.clamp(max=9)).softmax(1).repeat_interleave(3, 0)
    found, distinct = [], rows != 3
    for noise in (HostNoise(), kernel.DeviceNoise(len(rows), "cpu")):
        for row, sampling in enumerate(SETTINGS):
            noise.assign(row, sampling)
        noise.upload()
        noise.steer(steered := logits.clone(), rows, rows, 1, ids)
        drafted = noise.top_tokens(logits, rows, rows)
        sampled = noise.sample(probs, rows, torch.arange(len(probs)))
        found.append([sampled, steered[distinct], drafted[distinct, 0], drafted[:2, TOP_K]])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
    torch.testing.assert_close(drafted[:1], likeliest_tokens(logits[:1]))
    for broken in (torch.nan, torch.inf, -torch.inf):
        drafted = noise.top_tokens(torch.full_like(logits, broken), rows, rows)
        assert (
            (drafted >= 0) & (drafted < torch.tensor([SIZE, 1.01]).repeat_interleave(TOP_K))
        ).all()


def compiles():
    """For an A100, an H100 and a B200."""
    types = {"values": "*fp32", "table": "*fp64", "rows": "*i64", "positions": "*i64"}
    uses = [(0, {"out": "*i32"}), (1, {"out": "*fp32"}), (2, {}), (2, {"ids": "*i64"})]
    for capability in (80, 90, 100):
        for use, pointers in uses:
            constants = {"use": use, "block": kernel._MAX_BLOCK}
            constants |= {name: None for name in ("ids", "out") if name not in pointers}
            signature = dict.fromkeys(kernel._draw.arg_names, "i32") | types | pointers
            signature |= dict.fromkeys(constants, "constexpr")
            compiled = triton.compile(
                ASTSource(kernel._draw, signature, constants),
                GPUTarget("cuda", capability, 32),
                {"num_warps": kernel._WARPS},
            )
            assert compiled.asm["cubin"]


if __name__ == "__main__":
    {"draws": draws, "compiles": compiles}[sys.argv[1]]()
