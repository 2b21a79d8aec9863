"""The tensor-parallel sizes that a model can use."""

from spectre_runtime.deploy.placement.footprint import Footprint

EXPERT_PARALLEL_FLAGS = ("--ep-size", "--expert-parallel-size")
USUAL_TP_SIZES = (1, 2, 4, 8, 16)


def why_not_split(model: Footprint, tp: int) -> str | None:
    """The reason why SGLang would refuse this size, or None."""
    shape = model.architecture
    if not shape.splits_across(tp):
        return (
            f"{model.name} has {shape.heads} attention heads and {shape.kv_heads} KV heads, "
            f"which do not split across {tp} ranks"
        )
    ep = _expert_parallel_size(model, tp)
    if tp % ep:
        return f"An expert-parallel size of {ep} does not divide {tp} ranks"
    if shape.experts % ep:
        return f"{model.name} has {shape.experts} experts, which do not split into {ep} groups"
    if not _keeps_blocks_whole(model, tp // ep):
        part = "experts" if shape.experts > 1 else "MLP layers"
        return (
            f"{model.name} is block-FP8, and its {part} of size {shape.mlp_size} do not split "
            f"across {tp // ep} ranks into whole blocks of {shape.weight_block}"
        )
    return None


def expert_parallel_remedy(model: Footprint, tp: int) -> str | None:
    """The flags with which a mixture of experts can use a size that would cut its blocks."""
    shape = model.architecture
    if not shape.splits_across(tp) or _keeps_blocks_whole(model, tp):
        return None
    for ep in range(2, tp + 1):
        if tp % ep == 0 and shape.experts % ep == 0 and _keeps_blocks_whole(model, tp // ep):
            return f"--tp {tp} --target-args '--ep-size {ep}'"
    return None


def _expert_parallel_size(model: Footprint, tp: int) -> int:
    if model.architecture.experts == 1:
        return 1
    # An all-to-all backend gives every rank experts of its own, whatever --ep-size says.
    if model.flags.text("--moe-a2a-backend") not in (None, "none"):
        return tp
    return max(model.flags.number(*EXPERT_PARALLEL_FLAGS) or 1, 1)


def _keeps_blocks_whole(model: Footprint, ranks: int) -> bool:
    shape = model.architecture
    return (
        ranks == 1 or not shape.weight_block or shape.mlp_size % (ranks * shape.weight_block) == 0
    )
