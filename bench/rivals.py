"""Contestants that are timed beside fastnn."""

import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import joblib

TURN_SECONDS = 0.1
SETTLE_SECONDS = 0.12  # OpenBLAS and OpenMP threads spin for a while after their work
_PROCESSES = {}


def median_seconds(call):
    """Of as many calls as fit in a turn."""
    times = []
    while sum(times) < TURN_SECONDS:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Local:
    """A function of this process."""

    def __init__(self, name, call):
        self.name, self._call = name, call

    def answer(self):
        return self._call()

    def seconds(self):
        return median_seconds(self._call)


class Peer:
    """`make(*arguments)` in a process of its own, since JAX fixes its thread count when it starts."""

    def __init__(self, name, cores, make, *arguments, platform="cpu"):
        self.name, self._place, self._recipe = name, (cores, platform), (make, *arguments)

    def answer(self):
        return _process(*self._place).submit(_answer, *self._recipe).result()

    def seconds(self):
        return _process(*self._place).submit(_seconds, *self._recipe).result()


def at_each_thread_count(name, make, *arguments):
    return [Peer(name, cores, make, *arguments) for cores in sorted({1, joblib.cpu_count()})]


def _process(*place):
    if place not in _PROCESSES:
        _PROCESSES[place] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine, place)
    return _PROCESSES[place]


def _confine(cores, platform):
    import threadpoolctl

    os.environ |= {"OMP_NUM_THREADS": str(cores), "OPENBLAS_NUM_THREADS": str(cores)}
    os.environ |= {"JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    threadpoolctl.threadpool_limits(cores)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


@functools.lru_cache(8)
def _made(make, *arguments):
    return make(*arguments)


def dismiss():
    """Ends the peers' processes, with whatever modes a benchmark has set in them."""
    while _PROCESSES:
        _PROCESSES.popitem()[1].shutdown()


def _answer(*recipe):
    return _made(*recipe)()


def _seconds(*recipe):
    return median_seconds(_made(*recipe))
