"""One core for each of the model's threads.

When two models take turns, the kernel often wakes a model's threads on the same core, and each
matrix product then runs at a fraction of its speed.
"""

import os
from importlib import import_module

CORES = sorted(os.sched_getaffinity(0))  # before any pinning

_pinning = False


def prepare_pinning() -> None:
    """Call before torch is imported, which is when OpenMP reads its settings."""
    global _pinning
    owns_every_core = len(CORES) > 1 and os.environ.get("OMP_NUM_THREADS") == str(len(CORES))
    if not owns_every_core or {"OMP_PROC_BIND", "OMP_PLACES"} & os.environ.keys():
        return
    os.environ["OMP_PROC_BIND"] = "close"
    os.environ["OMP_PLACES"] = ",".join(f"{{{core}}}" for core in CORES)
    import_module("torch")
    os.sched_setaffinity(0, CORES)  # OpenMP pinned this thread, which will serve HTTP
    _pinning = True


def pin_scheduler() -> None:
    """Call in the thread that runs the model, once loading no longer needs every core."""
    if _pinning:
        os.sched_setaffinity(0, CORES[:1])
