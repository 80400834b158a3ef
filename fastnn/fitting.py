"""The loop over epochs, with its history, early stopping and callbacks."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._backends.work import Work
from .descent import Course, Settings
from .history import Epoch, History

Callback = Callable[[Epoch], object]


class _Best(NamedTuple):
    loss: float
    epoch: int
    parameters: np.ndarray


def run_epochs(
    course: Course,
    next_settings: Callable[[], Settings],
    *,
    epochs: int,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    judge: Callback = lambda epoch: None,
    show: Callable[..., None] = lambda epochs_done, **losses: None,
    trainer: Any = None,
) -> Work[History]:
    """`next_settings` is asked before each epoch, so that a callback can change them.

    `judge` is a callback that leaves the host's weights alone, and so need not wait for them.
    """
    history = History(loss=[], val_loss=[]) if course.validates else History(loss=[])
    losses, parameters, best = history["loss"], course.descent.network.parameters, None
    try:
        for number in range(1, epochs + 1):
            settings = next_settings()
            loss, val_loss = yield from course.advance(settings, number, lambda part: show(len(losses) + part))
            losses.append(loss)
            if val_loss is not None:
                history["val_loss"].append(val_loss)
            show(number, loss=loss, val_loss=val_loss)

            epoch = Epoch(number, loss, val_loss, trainer)
            if patience is not None:
                # The epoch's own loss would not do: it was taken before the updates that made these weights.
                watched = (yield from course.loss(course.training, settings)) if val_loss is None else val_loss
                if best is None or watched < best.loss:
                    best = _Best(watched, number, course.backend.current().copy())
                elif number - best.epoch >= patience:
                    epoch.stop()
            judge(epoch)
            for callback in callbacks:
                course.backend.release()
                callback(epoch)
            if course.group.size > 1:
                course.group.agree("weights after their callbacks", f"checksum {zlib.crc32(parameters.data):08x}")
            if any(course.group.gather("the end of an epoch", epoch.stopped)):
                break
    finally:
        course.backend.release()
        if best is not None:
            history.best_epoch, parameters[...] = best.epoch, best.parameters
    return history
