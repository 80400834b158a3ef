"""Many runs side by side, under one progress bar."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends import backend_class
from .progress import Progress
from .run import TrainingRun, train


class Planned(NamedTuple):
    device: str
    start: Callable[[Callable[..., None]], TrainingRun]  # takes the run's `show`
    finish: Callable[[TrainingRun, int | None], Any]  # takes the threads that it may use


class _Cancelled(Exception):
    pass


def train_together(plans: Sequence[Planned], threads: int | None, progress: bool | None) -> list[Any]:
    """What each `finish` gives. They start in order, so that with the longest first no core is left with a long one."""
    results, bar = list[Any]([None] * len(plans)), Progress(len(plans), "fits", progress)
    shares, epochs, lock, cancelled = np.zeros(len(plans)), [1] * len(plans), threading.Lock(), threading.Event()

    def show(index: int, epochs_done: float, **_: float) -> None:
        if cancelled.is_set():
            raise _Cancelled
        shares[index] = epochs_done / epochs[index]
        if bar.is_due():
            with lock:
                bar.show(float(shares.sum()))

    def start(index: int) -> tuple[int, TrainingRun]:
        run = plans[index].start(functools.partial(show, index))
        epochs[index] = run.options.epochs
        return index, run

    def complete(started: list[tuple[int, TrainingRun]], threads: int | None) -> None:
        with contextlib.suppress(_Cancelled):
            train([run for _, run in started], threads)
            for index, run in started:
                results[index] = plans[index].finish(run, threads)
                show(index, epochs[index])

    with contextlib.closing(bar):
        for device in dict.fromkeys(plan.device for plan in plans):
            starts = [functools.partial(start, index) for index, plan in enumerate(plans) if plan.device == device]
            backend_class(device).share_out(starts, complete, threads, cancelled.set)
    return results
