"""What a fit reports: to callbacks after each epoch, and to its caller at the end."""

from dataclasses import dataclass, field
from typing import Any

from ._arguments import needing_extra


@dataclass
class Epoch:
    """What a callback is given. `number` counts this call's epochs from 1."""

    number: int
    loss: float
    val_loss: float | None
    trainer: Any
    metrics: dict[str, float] = field(default_factory=dict)  # by the history's names
    stopped: bool = field(default=False, init=False)

    def stop(self) -> None:
        """Makes this epoch the last."""
        self.stopped = True


class History(dict[str, list[float]]):
    """`history["loss"]`, and `history["val_loss"]` if there was validation, by epoch; and each metric likewise."""

    best_epoch: int | None = None  # with `patience`: the epoch, from 1, whose weights the model has; 0 if from before

    def plot(self, ax: Any = None) -> Any:
        """Draws the curves on a Matplotlib axes, and returns it. Needs the `plot` extra."""
        with needing_extra("plot", "plot"):
            from matplotlib import pyplot, ticker

        ax = ax or pyplot.subplots()[1]
        for key, label in (("loss", "training"), ("val_loss", "validation")):
            if losses := self.get(key):
                ax.plot(range(1, len(losses) + 1), losses, label=label, marker="." if len(losses) < 30 else None)
        if self.best_epoch is not None:
            ax.axvline(self.best_epoch, color="grey", linestyle=":", label="best epoch")
        ax.set(xlabel="epoch", ylabel="loss")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        ax.legend()
        return ax
