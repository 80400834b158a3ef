"""The process's worker threads, and how many of them a call may use."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ..plan.layout import aligned_zeros
from .tuning import SPARE_BYTES

_LOCAL = threading.local()


def available_threads() -> int:
    """The least of the usable cores and every limit that the user or a worker pool has set."""
    import joblib  # slow to import, and small fits never ask

    limits = [joblib.cpu_count(), *(library.num_threads for library in _thread_pools())]
    settings = (os.environ.get(name, "").split(",")[0] for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return max(1, min(limits + [int(setting) for setting in settings if setting.isdigit()]))


@functools.cache
def _thread_pools() -> list[Any]:
    """The BLAS libraries' pools, through which `threadpoolctl.threadpool_limits` reaches us."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a fork leaves threads behind.

    It has no real limit: a member left in a queue would keep the rest of its team at a barrier.
    """
    return ThreadPoolExecutor(1 << 16, "fastnn")


def run_team(size: int, work: Callable[[int], None], stop: Callable[[], None]) -> None:
    """Calls `work(member)` on `size` threads, this one included. `stop` must end them all early.

    However this returns, no member is still running: they write to memory that the caller owns.
    """

    def member(index: int) -> None:
        try:
            work(index)
        except BaseException:
            stop()
            raise

    others = []
    try:
        for index in range(1, size):
            others.append(_workers(os.getpid()).submit(member, index))
        work(0)
        for other in others:
            other.result()
    except BaseException:
        stop()
        wait(others)
        raise


def spare(dtype: np.dtype) -> np.ndarray:
    """This thread's room for packed panels and blocks of gradient."""
    rooms: dict[Any, np.ndarray] = vars(_LOCAL)
    if dtype not in rooms:
        rooms[dtype] = aligned_zeros(SPARE_BYTES // dtype.itemsize, dtype)
    return rooms[dtype]
