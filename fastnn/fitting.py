"""The loop over epochs, with its history, early stopping, callbacks and progress."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .descent import Course, Settings
from .history import Epoch, History
from .progress import Progress

Callback = Callable[[Epoch], object]


class Patience:
    """A callback that stops after `epochs` epochs with no better loss, and remembers the best weights."""

    def __init__(self, epochs: int, parameters: np.ndarray, training_loss: Callable[[], float]) -> None:
        self._epochs, self._parameters, self._training_loss = epochs, parameters, training_loss
        self._best: tuple[float, int, np.ndarray] | None = None

    def __call__(self, epoch: Epoch) -> None:
        # The epoch's own loss would not do: it was taken before the updates that made these weights.
        loss = self._training_loss() if epoch.val_loss is None else epoch.val_loss
        if self._best is None or loss < self._best[0]:
            self._best = (loss, epoch.number, self._parameters.copy())
        elif epoch.number - self._best[1] >= self._epochs:
            epoch.stop()

    def restore(self) -> int | None:
        """Puts the best weights back, and returns their epoch."""
        if self._best is None:
            return None
        _, number, self._parameters[...] = self._best
        return number


def run_epochs(
    course: Course,
    settings: Callable[[], Settings],
    *,
    epochs: int,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = False,
    trainer: Any = None,
) -> History:
    """`settings` is asked before each epoch, so that a callback can change them."""
    history = History(loss=[], val_loss=[]) if course.validates else History(loss=[])
    parameters = course.descent.network.parameters
    best = (
        None if patience is None else Patience(patience, parameters, lambda: course.loss(course.training, settings()))
    )
    callbacks = [best, *callbacks] if best else callbacks
    losses, bar = history["loss"], Progress(epochs, "epochs", progress)
    try:
        for number in range(1, epochs + 1):
            loss, val_loss = course.advance(settings(), f"epoch {number}", lambda part: bar.show(len(losses) + part))
            course.descent.epochs += 1
            losses.append(loss)
            if val_loss is not None:
                history["val_loss"].append(val_loss)
            bar.show(number, loss=loss, val_loss=val_loss)
            epoch = Epoch(number, loss, val_loss, trainer)
            for callback in callbacks:
                callback(epoch)
            if epoch.stopped:
                break
    finally:
        history.best_epoch = best.restore() if best else None
        bar.close()
    return history
