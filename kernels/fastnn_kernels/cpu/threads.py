"""The process's worker threads, and how many of them a call may use."""

import contextlib
import functools
import os
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from ..memory import address, aligned_zeros
from .tuning import SPARE_BYTES

_BLAS_LIMITS: dict[int, tuple[threading.Lock, list[dict[str, int]]]] = {}


def available_threads() -> int:
    """The least of the usable cores and every limit that the user or a worker pool has set."""
    cores = _usable_cores(os.getpid(), int(time.monotonic()))
    with _blas_limits()[0]:
        limits = [cores, *_blas_threads(_blas().lib_controllers).values()]
    settings = (os.environ.get(name, "").split(",")[0] for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return max(1, min(limits + [int(setting) for setting in settings if setting.isdigit()]))


@functools.lru_cache(1)
def _usable_cores(process: int, second: int) -> int:
    """Asked at most once a second, since reading the container's quota takes as long as a small epoch."""
    import joblib  # slow to import, and small fits never ask

    return joblib.cpu_count()


@functools.cache
def _blas() -> Any:
    """The BLAS libraries' pools, through which `threadpoolctl.threadpool_limits` reaches us."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _blas_limits() -> tuple[threading.Lock, list[dict[str, int]]]:
    """A lock, and what each of our limits that is in force replaced. For each process, since a fork leaves threads."""
    return _BLAS_LIMITS.setdefault(os.getpid(), (threading.Lock(), []))


def _blas_threads(libraries: list[Any]) -> dict[str, int]:
    """Each library's threads as they would be without our limits."""
    replaced = ChainMap(*_blas_limits()[1])
    now = {library.filepath: library.num_threads for library in libraries}
    return {path: replaced.get(path, 1) if threads == 1 else threads for path, threads in now.items()}


@contextlib.contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """A context in which no BLAS that is loaded now starts threads. Several threads may be in it at once.

    Each restores the setting from before any of them. Leaving that to the last would not do: some libraries
    keep a setting for each thread, and threadpoolctl may let only the thread that set a shared one change it.
    """
    import threadpoolctl

    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    lock, in_force = _blas_limits()
    with lock:
        in_force.append(before := _blas_threads(libraries))
    try:
        for library in libraries:
            library.set_num_threads(1)
        yield
    finally:
        with lock:
            for library in libraries:
                library.set_num_threads(before[library.filepath])
            in_force.remove(before)


class _Worker:
    """A thread that waits for calls.

    An executor would not do: a member left in its queue keeps the rest of its team at a barrier,
    and it refuses work from a fit in the background once the main thread has ended.
    """

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[[], None], threading.Lock]] = SimpleQueue()
        threading.Thread(target=self._serve, name="fastnn", daemon=True).start()

    def _serve(self) -> None:
        while True:
            call, running = self.calls.get()
            call()
            del call  # and with it the user's data
            _idle_workers(os.getpid()).append(self)
            running.release()


@functools.cache
def _idle_workers(process: int) -> list[_Worker]:
    """For each process, since a fork leaves threads behind."""
    return []


def take(shared: list[Any]) -> Any:
    """The last item of a list that other threads also take from, or None."""
    try:
        return shared.pop()
    except IndexError:
        return None


def run_team(size: int, work: Callable[[int], None], stop: Callable[[], None]) -> None:
    """Calls `work(member)` on `size` threads, this one included. `stop` must end them all early.

    However this returns, no member is still running: they write to memory that the caller owns.
    """
    errors: list[BaseException] = []
    running = {index: threading.Lock() for index in range(1, size)}
    at_work: set[int] = set()
    abandoned = False

    def member(index: int) -> None:
        at_work.add(index)  # before it looks, so that it is either waited for or does nothing
        try:
            if not abandoned:
                work(index)
        except BaseException as error:
            errors.append(error)
            stop()
        at_work.remove(index)

    try:
        for index, lock in running.items():
            lock.acquire()
            (take(_idle_workers(os.getpid())) or _Worker()).calls.put((functools.partial(member, index), lock))
        work(0)
        for lock in running.values():
            lock.acquire()
    except BaseException:
        abandoned = True
        stop()
        for index in at_work.copy():
            running[index].acquire()
        raise
    if errors:
        raise errors[0]


def mapped(function: Callable[[Any], Any], items: Sequence[Any], threads: int | None) -> list[Any]:
    """`map` on at most that many threads, for a function that releases the GIL."""
    if threads == 1 or len(items) <= 1:
        return list(map(function, items))
    pending, results = list(range(len(items)))[::-1], [None] * len(items)

    def work(member: int) -> None:
        while (index := take(pending)) is not None:
            results[index] = function(items[index])

    run_team(min(len(items), threads or available_threads()), work, pending.clear)
    return results


class _Spare(threading.local):
    def __init__(self) -> None:
        self.room = aligned_zeros(SPARE_BYTES, np.uint8)
        self.address = address(self.room)


_SPARE = _Spare()


def spare() -> int:
    """The address of this thread's room for packed panels and blocks of gradient."""
    return _SPARE.address
