"""LoRA adapters on a target: the memory of SGLang's pool for them, and the flags they need."""

import os

from spectre_runtime.deploy.models.adapters import Adapter, read_adapter
from spectre_runtime.deploy.models.architecture import Architecture
from spectre_runtime.deploy.models.files import Model
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.errors import UsageError

_ADAPTERS_PER_BATCH = 8  # SGLang's default, with the base model as one of them
_CPU_BACKEND = "torch_native"
_MLP_MODULES = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
_TABLES = {"embed_tokens", "lm_head"}


def adapter_parameters(shape: Architecture, largest: Adapter, flags: SglangFlags) -> int:
    """The pool has room for a batch's adapters, each of the largest rank on every module."""
    modules, every = largest.modules, "all" in largest.modules
    per_layer = 0
    if every or modules - _MLP_MODULES - _TABLES:  # inputs and outputs of q, k, v and o
        per_layer += 4 * shape.hidden + 2 * shape.attention_size + shape.kv_values // shape.layers
    if every or modules & _MLP_MODULES:
        per_layer += 3 * shape.experts * (shape.hidden + shape.mlp_size)
    tables = len(_TABLES if every else modules & _TABLES) * (shape.hidden + shape.vocabulary)
    slots = flags.number("--max-loras-per-batch") or _ADAPTERS_PER_BATCH
    return slots * largest.rank * (shape.layers * per_layer + tables)


def adapter_arguments(model: Model, device: str, largest: Adapter, flags: SglangFlags) -> list[str]:
    backend = flags.text("--lora-backend")
    if device != "cpu":
        if backend == _CPU_BACKEND:
            raise UsageError(
                f"SGLang's {_CPU_BACKEND} LoRA backend has no CUDA graphs for passes over drafts. "
                "Remove --lora-backend."
            )
        return []
    if model.architecture.experts > 1 and largest.modules & {"all", *_MLP_MODULES}:
        raise UsageError(
            f"Adapters on the experts of {model.name} need a GPU. On a CPU, use adapters on its "
            "attention alone."
        )
    if backend not in (None, _CPU_BACKEND) and not os.environ.get("TRITON_INTERPRET"):
        raise UsageError(f"--lora-backend {backend} needs a GPU. Remove it.")
    return [] if backend else ["--lora-backend", _CPU_BACKEND]


def largest_adapter(flags: SglangFlags) -> Adapter | None:
    """One as large as any that the server can load. None if it serves no adapters."""
    adapters = [read_adapter(entry) for entry in flags.values("--lora-paths")]
    rank, modules = flags.number("--max-lora-rank"), flags.values("--lora-target-modules")
    if not adapters and not flags.has("--enable-lora"):
        return None
    if not adapters and not (rank and modules):
        raise UsageError(
            "--enable-lora needs adapters in --lora-paths, or both --max-lora-rank and "
            "--lora-target-modules."
        )
    if rank and (larger := next((each for each in adapters if each.rank > rank), None)):
        raise UsageError(
            f"The adapter {larger.path} has rank {larger.rank}, and --max-lora-rank is {rank}. "
            "Raise that, or drop it."
        )
    return Adapter(
        path="",
        rank=rank or max(adapter.rank for adapter in adapters),
        modules=frozenset(modules or (name for each in adapters for name in each.modules)),
    )
