"""Picks a worker's way to draw. The kernel is used only once it has matched the CPU's draws."""

import torch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from spectre_runtime.engine.noise.host import TOP_K, HostNoise
from spectre_runtime.engine.noise.kernel import DeviceNoise
from spectre_runtime.engine.startup.arguments import CPU_ATTENTION
from spectre_runtime.engine.startup.fast_paths import or_fall_back
from spectre_runtime.request import Sampling

# The filters are tight, so that draws are repeated.
_CHECKED = (
    None,
    Sampling(1 << 52 | 5, 1.0, TOP_K_ALL, 1.0, 0.0),
    Sampling(2, 1.5, 3, 1.0, 0.0, start=4),
    Sampling(3, 1.2, TOP_K_ALL, 0.3, 0.0, start=-4),
    Sampling(4, 2.0, TOP_K_ALL, 1.0, 0.4),
)


def new_noise(runner: ModelRunner, fast_paths: bool, fallbacks: list[str]) -> HostNoise | None:
    if get_exec().kernel.attention_backend == CPU_ATTENTION:
        return HostNoise()
    if fast_paths:
        with or_fall_back(fallbacks, "drafts do not follow the sample"):
            check_kernel(runner.model_config.vocab_size, runner.device)
            return DeviceNoise(len(runner.req_to_token_pool.req_to_token), runner.device)
    return None


def check_kernel(vocabulary: int, device: str) -> None:
    """It also compiles the kernel for this vocabulary, so that no request waits for that."""
    count = len(_CHECKED)
    logits = 3 * torch.randn(count, vocabulary, generator=torch.Generator().manual_seed(0))
    probs, found = logits.softmax(1), []
    for noise, place in ((HostNoise(), "cpu"), (DeviceNoise(count, device), device)):
        for row, sampling in enumerate(_CHECKED):
            noise.assign(row, sampling)
        noise.upload()
        own, rows = logits.to(place, copy=True), torch.arange(count, device=place)
        sampled = noise.sample(probs.to(place), rows, rows + 7)
        drafted = noise.top_tokens(own, rows, rows + 7)
        noise.steer(own, rows, rows + 7, 1, None)
        outcomes = sampled, drafted[:, 0], own.argmax(1), drafted[:, TOP_K]
        found.append(torch.stack([outcome.float() for outcome in outcomes]).cpu())
    # Sampled rows' confidences differ a little, since a CPU leaves unlikely tokens out.
    expected, ours = (torch.cat([each[:3].flatten(), each[3, :2]]) for each in found)
    if not torch.allclose(ours, expected, rtol=0, atol=1e-3):
        raise RuntimeError("the sampling kernel disagrees with the CPU")
