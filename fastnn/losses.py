"""Losses: a name, an object where there are settings, or a NumPy function. Each stands for a `Loss`."""

import functools
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastnn_kernels.expressions.evaluation import RowLoss
from fastnn_kernels.formulas import without_settings
from fastnn_kernels.formulas.losses import ELEMENTWISE_LOSSES
from fastnn_kernels.graph.steps import Objective

from ._arguments import choice, description, number, settle
from .functions import Function, as_function

_row_loss = functools.lru_cache(RowLoss)


class Task(Enum):
    REGRESSION = auto()
    MULTICLASS = auto()  # a row has one class, and each output is one class's probability
    BINARY = auto()  # each output says yes or no


class Targets(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    need: str = ""  # how an error says so


class Loss(NamedTuple):
    formula: str | Function  # in the kernels' formulas, or the user's own
    settings: tuple[float, ...] = ()
    link: str | None = None  # the last activation that it needs, through which it is computed from logits
    sums_outputs: bool = False  # or else it averages them
    targets: Targets = Targets()
    task: Task = Task.REGRESSION
    counts: bool = False  # the likelihood has a term in log y!, which the formula leaves out
    ending: str = ""  # of the model, under a loss of the user's own
    columns: int = 0  # of y, likewise, once it is bound

    @property
    def is_own(self) -> bool:
        return isinstance(self.formula, Function)

    def bound(self, outputs: int, y: np.ndarray) -> "Loss":
        """A loss of the user's own takes the width of y. It classifies if the model and y both hold probabilities."""
        if not isinstance(self.formula, Function):
            return self
        may_be_labels = self.ending == "softmax" and y.shape[1] == 1 and np.isin(y, range(outputs)).all()
        if may_be_labels and not self.formula.tells_columns_apart:
            raise ValueError("y is one column of labels, but this loss needs one-hot rows: give np.eye(classes)[y]")
        task = {"sigmoid": Task.BINARY, "softmax": Task.MULTICLASS}.get(self.ending)
        classifies = task and y.shape[1] == outputs and ((y == 0) | (y == 1)).all()
        classifies = classifies and (task == Task.BINARY or (y.sum(1) == 1).all())
        loss = self._replace(columns=y.shape[1], task=task if task and classifies else self.task)
        loss.objective(outputs)  # which checks the widths
        return loss

    def predicts_targets(self, outputs: int) -> bool:
        return self.columns in (0, outputs)

    def objective(self, outputs: int) -> Objective:
        if isinstance(self.formula, Function):
            return Objective(_row_loss(self.formula.expression, outputs, self.columns))
        return Objective(self.formula, self.settings, self.link is not None, 1 if self.sums_outputs else 1 / outputs)


def _on_probabilities(formula: str, link: str, task: Task) -> Loss:
    targets = Targets(0, 1, f"{formula!r} needs labels or probabilities between 0 and 1")
    return Loss(formula, (), link, task == Task.MULTICLASS, targets, task)


NAMED = {name: Loss(name) for name in without_settings(ELEMENTWISE_LOSSES)} | {
    "half_squared_error": Loss("half_squared_error", sums_outputs=True),
    "poisson": Loss("poisson", link="exp", targets=Targets(0, need="'poisson' needs counts of 0 or more"), counts=True),
    "binary_cross_entropy": _on_probabilities("binary_cross_entropy", "sigmoid", Task.BINARY),
    "cross_entropy": _on_probabilities("cross_entropy", "softmax", Task.MULTICLASS),
}


@description
class Quantile:
    """The pinball loss, max(q·e, (q − 1)·e) with e = y − ŷ, which is least at the `q`th quantile of y."""

    q: float = 0.5

    def __post_init__(self) -> None:
        settle(self, q=number("q", self.q, 0, 1, "()"))


LossLike: TypeAlias = str | Quantile | Function | Callable[[Any, Any], Any]


def checked(loss: LossLike) -> str | Quantile | Function:
    if isinstance(loss, Function) or callable(loss):
        return as_function(loss, is_loss=True)
    return loss if isinstance(loss, Quantile) else choice("loss", loss, NAMED)


@functools.lru_cache
def resolved(given: str | Quantile | Function, ending: str, scales_targets: bool) -> Loss:
    """The loss on a model that ends in `ending`."""
    if isinstance(given, Function):
        return Loss(given, ending="" if scales_targets else ending)
    loss = Loss("quantile", (given.q,)) if isinstance(given, Quantile) else NAMED[given]
    if loss.link and scales_targets:
        raise ValueError(f"the loss {given!r} needs its targets as they are: remove TargetScale")
    if loss.link and loss.link != ending:
        raise ValueError(f"the loss {given!r} needs a last layer of {loss.link!r}, but the model ends in {ending!r}")
    if ending == "threshold" and not scales_targets:
        return loss._replace(
            targets=Targets(0, 1, "a last layer of 'threshold' needs labels 0 and 1"), task=Task.BINARY
        )
    return loss
