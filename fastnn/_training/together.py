"""Many runs side by side, under one progress bar."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._backends import backend_class
from .progress import Progress
from .run import TrainingRun, train


class _Cancelled(Exception):
    pass


def train_together(
    devices: Sequence[str],
    begin: Callable[[int, Callable[..., None]], TrainingRun],
    finish: Callable[[int, TrainingRun, int | None], Any],
    threads: int | None,
    progress: bool | None,
) -> list[Any]:
    """One run on each of `devices`, made by `begin(index, show)`. Returns each one's `finish(index, run, threads)`.

    They begin in order, so that with the longest first no core is left with a long one at the end.
    """
    count, lock, cancelled = len(devices), threading.Lock(), threading.Event()
    results, bar = list[Any]([None] * count), Progress(count, "fits", progress)
    shares, epochs = np.zeros(count), [1] * count

    def show(index: int, epochs_done: float, **_: float) -> None:
        if cancelled.is_set():
            raise _Cancelled
        shares[index] = epochs_done / epochs[index]
        if bar.is_due():
            with lock:
                bar.show(float(shares.sum()))

    def start(index: int) -> tuple[int, TrainingRun]:
        run = begin(index, functools.partial(show, index))
        epochs[index] = run.options.epochs
        return index, run

    def complete(started: list[tuple[int, TrainingRun]], threads: int | None) -> None:
        with contextlib.suppress(_Cancelled):
            train([run for _, run in started], threads)
            for index, run in started:
                results[index] = finish(index, run, threads)
                show(index, epochs[index])

    with contextlib.closing(bar):
        for device in dict.fromkeys(devices):
            starts = [functools.partial(start, index) for index in range(count) if devices[index] == device]
            backend_class(device).share_out(starts, complete, threads, cancelled.set)
    return results
