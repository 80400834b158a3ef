"""The loop over epochs, with its history, early stopping, callbacks and progress."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .backends.protocol import Dataset
from .descent import Descent, Settings
from .history import Epoch, History
from .progress import Progress

Callback = Callable[[Epoch], object]


class Patience:
    """A callback that stops after `epochs` epochs with no better loss, and remembers the best weights."""

    def __init__(self, epochs: int, parameters: np.ndarray) -> None:
        self._epochs, self._parameters = epochs, parameters
        self._best: tuple[float, int, np.ndarray] | None = None

    def __call__(self, epoch: Epoch) -> None:
        loss = epoch.loss if epoch.val_loss is None else epoch.val_loss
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
    descent: Descent,
    next_epoch: Callable[[], tuple[Dataset, Settings]],
    *,
    epochs: int,
    held_out: Dataset | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = False,
    trainer: Any = None,
) -> History:
    """`next_epoch` is asked before each epoch, so that a callback can change the settings."""
    history = History(loss=[]) if held_out is None else History(loss=[], val_loss=[])
    best = None if patience is None else Patience(patience, descent.network.parameters)
    callbacks = [best, *callbacks] if best else callbacks
    losses, bar = history["loss"], Progress(epochs, "epochs", progress)
    try:
        for number in range(1, epochs + 1):
            loss, val_loss = descent.advance(
                *next_epoch(),
                moment=f"epoch {number}",
                held_out=held_out,
                first_loss=losses[0] if losses else math.inf,
                report=lambda fraction: bar.show(len(losses) + fraction),
            )
            descent.epochs += 1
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
