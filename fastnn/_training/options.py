"""What a fit is told: its options, which are a call's, and its settings, which are the trainer's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from fastnn_kernels.graph.steps import Objective, Rule

from .._arguments import count, flag, number, optional_count, settle
from ..history import Epoch
from ..schedules import Rate


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Trainer.fit`, which the searches take too."""

    epochs: int
    validation: Any = None
    patience: int | None = None
    sample_weight: Any = None
    class_weight: Mapping[int, float] | str | None = None
    groups: Any = None
    metrics: Any = ()
    monitor: str | None = None
    callbacks: Iterable[Callable[[Epoch], object]] = ()
    progress: bool | None = None

    def __post_init__(self) -> None:
        if callable(self.callbacks) or not all(map(callable, callbacks := tuple(self.callbacks))):
            raise TypeError("callbacks must be a list of functions that take an Epoch")
        if isinstance(validation := self.validation, Real):
            validation = number("validation", validation, 0, 1, "()")
        elif not (validation is None or (isinstance(validation, tuple | list) and len(validation) in (2, 3))):
            raise TypeError("validation must be a fraction, (X, y) or (X, y, sample_weight)")
        if not (self.monitor is None or isinstance(self.monitor, str)):
            raise TypeError(f"monitor must be the name of a metric, not {self.monitor!r}")
        if self.monitor and self.patience is None:
            raise ValueError("monitor names what patience watches, so give patience too")
        settle(
            self,
            epochs=count("epochs", self.epochs, 0),
            validation=validation,
            patience=optional_count("patience", self.patience, 0),
            monitor=None if self.monitor in ("loss", "val_loss") else self.monitor,
            callbacks=callbacks,
            progress=None if self.progress is None else flag("progress", self.progress),
        )

    @property
    def fraction(self) -> float | None:
        """Of the rows that are to be held out."""
        return self.validation if isinstance(self.validation, float) else None


class Settings(NamedTuple):
    objective: Objective
    rule: Rule
    rate: Rate
    batch_size: int | None
    shuffle: bool | str  # or "blocks"
    precision: str | None = None
    average_every: int | None = None
    history: int = 0  # of L-BFGS, if that is the optimizer
