"""The settings of a process that serves on a CPU, and one core for each of the model's threads.

When two models take turns, the kernel often wakes a model's threads on the same core, and each
matrix product then runs at a fraction of its speed.
"""

import os
import sys
import warnings
from importlib import import_module

CORES = sorted(os.sched_getaffinity(0))  # before any pinning

_main_core: int | None = None


def prepare_cpu_process() -> None:
    """Call before SGLang's layers are imported."""
    # SGLang compiles a few small functions on first use, which would stall a round for long.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    warnings.filterwarnings("ignore", message=".*(CUDA|NVML|Sparse CSR|quantiz).*")
    # SGLang does without these CUDA libraries if they are absent, and they take long to import.
    for name in ("flashinfer", "cutlass"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def prepare_pinning(from_last_core: bool = False) -> None:
    """Call before torch is imported, which is when OpenMP reads its settings.

    OpenMP holds this thread on its first core during that import. Two models that start from
    opposite ends therefore import side by side.
    """
    global _main_core
    owns_every_core = len(CORES) > 1 and os.environ.get("OMP_NUM_THREADS") == str(len(CORES))
    if not owns_every_core or {"OMP_PROC_BIND", "OMP_PLACES"} & os.environ.keys():
        return
    cores = CORES[::-1] if from_last_core else CORES
    os.environ["OMP_PROC_BIND"] = "close"
    os.environ["OMP_PLACES"] = ",".join(f"{{{core}}}" for core in cores)
    import_module("torch")
    os.sched_setaffinity(0, CORES)  # OpenMP pinned this thread, which will serve HTTP
    _main_core = cores[0]


def pin_scheduler() -> None:
    """Call in the thread that runs the model, once loading no longer needs every core."""
    if _main_core is not None:
        os.sched_setaffinity(0, [_main_core])
