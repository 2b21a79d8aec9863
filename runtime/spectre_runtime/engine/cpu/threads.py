"""Lets OpenMP's threads spin within a pass, but not on cores that another process needs.

A thread that sleeps between matrix products gives its core to another virtual machine, and gets it
back late. So GOMP_SPINCOUNT is long, and these are the two exceptions to it.
"""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARIES = ctypes.CDLL(None)  # libc, and the OpenMP that torch loaded
_SEMAPHORE = (ctypes.c_long * 8)()  # room for a sem_t
_OMP_PAUSE_SOFT = 1
_WATCH_S = 0.25
_CONTENDED = 0.15  # share of the time spent waiting for a core


@contextmanager
def threads_asleep() -> Iterator[None]:
    """For a wait: a parallel region whose other threads block on a semaphore."""
    _LIBRARIES.sem_init(_SEMAPHORE, 0, 0)
    _LIBRARIES.GOMP_parallel_start(_LIBRARIES.sem_wait, _SEMAPHORE, 0)
    try:
        yield
    finally:
        for _ in range(_LIBRARIES.omp_get_num_threads() - 1):
            _LIBRARIES.sem_post(_SEMAPHORE)
        _LIBRARIES.GOMP_parallel_end()


def spin_less_under_contention() -> None:
    """Call in the thread that runs the model."""
    schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if _LIBRARIES.omp_get_max_threads() > 1 and schedstat.exists():
        threading.Thread(target=_watch, args=[schedstat], daemon=True).start()


def _watch(schedstat: Path) -> None:
    """libgomp all but stops spinning while it has more threads than cores, even sleeping ones."""
    waited_s = 0.0
    while True:
        time.sleep(_WATCH_S)
        before, waited_s = waited_s, int(schedstat.read_text().split()[1]) / 1e9
        if waited_s - before > _CONTENDED * _WATCH_S:
            _LIBRARIES.GOMP_parallel(_LIBRARIES.getpid, None, 0, 0)  # gives this thread a team
        else:
            _LIBRARIES.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # ends that team alone
