"""Losses: a name, or an object where there are settings. Either stands for a `Loss`."""

import functools
import math
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from fastnn_kernels.formulas import without_settings
from fastnn_kernels.formulas.losses import ELEMENTWISE_LOSSES
from fastnn_kernels.graph.steps import Objective

from ._arguments import choice, description, number, settle


class Task(Enum):
    REGRESSION = auto()
    MULTICLASS = auto()  # a row has one class, and each output is one class's probability
    BINARY = auto()  # each output says yes or no


class Targets(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    need: str = ""  # how an error says so


class Loss(NamedTuple):
    formula: str  # in the kernels' formulas
    settings: tuple[float, ...] = ()
    link: str | None = None  # the last activation that it needs, through which it is computed from logits
    sums_outputs: bool = False  # or else it averages them
    targets: Targets = Targets()
    task: Task = Task.REGRESSION
    counts: bool = False  # the likelihood has a term in log y!, which the formula leaves out

    def objective(self, outputs: int) -> Objective:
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


LossLike: TypeAlias = str | Quantile


def checked(loss: LossLike) -> LossLike:
    return loss if isinstance(loss, Quantile) else choice("loss", loss, NAMED)


@functools.lru_cache
def resolved(given: LossLike, ending: str, scales_targets: bool) -> Loss:
    """The loss on a model that ends in `ending`."""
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
