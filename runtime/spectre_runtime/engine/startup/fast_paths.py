"""A fast path is used only once it has matched the plain one on this hardware."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from sglang.srt.model_executor.model_runner import ModelRunner

from spectre_runtime.engine.startup.fatal import announce, fatal

# As a share of the logits' standard deviation. A wrong mask or position gives an error near 1.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}
_QUANTISED_TOLERANCE = 0.35  # activations are rounded too, with scales that depend on the pass
_MAX_CAUSE_CHARS = 200

logger = logging.getLogger(__name__)


def mismatch(runner: ModelRunner, error: float) -> str | None:
    """The figures for a message, if rounding cannot explain this error in the logits."""
    config = runner.model_config
    is_quantised = config.quantization or runner.kv_cache_dtype != config.dtype
    allowed = _QUANTISED_TOLERANCE if is_quantised else _TOLERANCE[config.dtype]
    return None if error <= allowed else f"(error {error:.2f}, allowed {allowed})"


@contextmanager
def or_fall_back(fallbacks: list[str], instead: str) -> Iterator[None]:
    """If the body fails, say so in the log and in `fallbacks`, and go on without its result."""
    try:
        yield
    except Exception as error:  # SGLang reports a failed capture as a bare Exception
        logger.warning("A fast path failed its start-up check.", exc_info=True)
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_CHARS] or type(error).__name__
        _require_working_device(cause)
        fallbacks.append(f"{instead}, which is slower: {cause}")
        announce(fallbacks[-1])


def _require_working_device(cause: str) -> None:
    """Some errors last for the life of a CUDA context, and a failed capture can break sampling."""
    if torch.cuda.is_initialized():
        try:
            torch.rand(1, device="cuda").item()
        except RuntimeError:
            fatal(f"a fast path failed and left the GPU unusable ({cause}). Use --no-fast-paths.")
