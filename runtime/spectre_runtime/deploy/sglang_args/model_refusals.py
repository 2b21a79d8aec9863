"""Models that cannot work on a device, or with some flags, refused before their weights load."""

from spectre_runtime.deploy.models.files import Model
from spectre_runtime.deploy.models.layers import GATED_DELTA
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.errors import UsageError

# SGLang's classes for these take any pass of several tokens for a prefill, or place an image's
# tokens as they generate them.
_CANNOT_VERIFY = ("LlavaLlama", "LlavaQwen", "LlavaMistral", "LlavaVid", "YiVL", "GlmImage")
VERIFY_KERNEL = "--linear-attn-verify-backend"
_REPLAY_FLAGS = ("--enable-linear-replayssm", "--enable-linear-replayssm-spec")


def check_verifies(target: Model) -> None:
    if name := next((c for c in target.architecture.classes if c.startswith(_CANNOT_VERIFY)), None):
        raise UsageError(
            f"{target.name} is a {name}, with which SGLang cannot verify drafts. "
            "Serve it with plain SGLang."
        )


def check_servable(model: Model, device: str, flags: SglangFlags, as_target: bool) -> None:
    if as_target and model.architecture.state and flags.has("--enable-streaming-session"):
        raise UsageError(
            f"A streaming session would keep the recurrent state of {model.name} from past a "
            "turn's stop. Remove --enable-streaming-session, or serve with plain SGLang."
        )
    if model.architecture.state and flags.has(*_REPLAY_FLAGS):
        raise UsageError(
            f"spectre cannot roll back ReplaySSM's buffers. Remove {_REPLAY_FLAGS[0]} or "
            f"{_REPLAY_FLAGS[1]} from the flags of {model.name}."
        )
    if as_target and model.architecture.state and flags.text(VERIFY_KERNEL) not in (None, "triton"):
        raise UsageError(
            f"Only Triton's kernel verifies rounds of every width for {model.name}. "
            f"Remove {VERIFY_KERNEL}."
        )
    if device == "cpu" and (feature := _needs_a_gpu(model, flags)):
        raise UsageError(
            f"{model.name} has {feature}, for which spectre has no CPU kernels. "
            "Use a GPU, or another model."
        )


def _needs_a_gpu(model: Model, flags: SglangFlags) -> str | None:
    shape = model.architecture
    if shape.state and shape.state.kind != GATED_DELTA:
        return f"{shape.state.kind} layers"
    if shape.latent_attention:
        return "latent attention (MLA)"
    if shape.family == "llama4":
        return "experts whose inputs are weighted"
    if method := shape.quantisation or flags.text("--quantization"):
        return f"quantised weights ({method})"
    return None
