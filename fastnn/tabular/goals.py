"""What a network learns of y. Those that learn a number in different ways make errors that average out."""

from typing import NamedTuple

import numpy as np

from .._backends.protocol import Dataset
from .._data.columns import summarize
from ..losses import NAMED, Loss
from ..scalers import Statistics

HISTOGRAM_BINS, QUANTILE_ROWS = 6, 1 << 13
FLOOR = 0.5  # a multiplicative model's zero lies this many deviations below the least target


class Goal(NamedTuple):
    targets: np.ndarray
    loss: Loss
    constant: np.ndarray  # the last layer's bias that gives the best constant prediction
    scaling: Statistics | None = None  # from its outputs to y
    values: np.ndarray | None = None  # (outputs, 1): what each stands for, if they are probabilities of numbers
    varies: np.ndarray | bool = True  # whether each output's target does

    def constant_loss(self, rows: np.ndarray, weights: np.ndarray | None) -> float:
        """For `classes` and `mean`."""
        if self.scaling:
            losses = np.square((self.targets[rows] - self.scaling.offset) / self.scaling.spread).mean(1)
        else:
            losses = -self.constant[self.targets[rows]]
        return float((losses if weights is None else losses * weights[rows]).mean())


def classes(data: Dataset, count: int) -> Goal:
    totals = np.bincount(*data.chosen(), count) + 1e-3  # a class may have no weight
    return Goal(data.targets, NAMED["cross_entropy"], np.log(totals / totals.sum()))


def mean(data: Dataset) -> Goal:
    summary, width = summarize(data.targets, data.subset), data.targets.shape[1]
    scaling = Statistics.of(summary.mean, np.sqrt(summary.variance) * summary.varies, width, "the fit")
    targets, weights = data.chosen()
    if weights is not None:
        scaling = scaling._replace(offset=summary.mean + np.average(targets - summary.mean, 0, weights))
    return Goal(data.targets, NAMED["mse"], np.zeros(width), scaling, varies=summary.varies)


def product(data: Dataset, plain: Goal) -> Goal:
    """The mean as an exponential, so that the columns' effects multiply."""
    assert plain.scaling is not None
    targets, weights = data.chosen()
    scaling = plain.scaling._replace(offset=targets.min(0) - FLOOR * plain.scaling.spread)
    sizes = ((data.targets - scaling.offset) / scaling.spread).clip(0)
    return Goal(sizes, NAMED["poisson"], np.log(np.average(sizes[data.row_numbers], 0, weights)), scaling)


def histogram(data: Dataset, plain: Goal) -> Goal:
    """Probabilities over a few quantiles. A row is shared between the two around it, which keeps its mean exact."""
    assert plain.scaling is not None
    standard = ((data.targets - plain.scaling.offset) / plain.scaling.spread)[:, 0]
    own = standard[data.row_numbers]
    inner = np.quantile(own[:: 1 + len(own) // QUANTILE_ROWS], np.arange(1, HISTOGRAM_BINS) / HISTOGRAM_BINS)
    values = np.unique([own.min(), *inner, own.max()])
    positions = np.interp(standard, values, np.arange(len(values))).astype(np.float32)
    shares = (1 - np.abs(positions[:, None] - np.arange(len(values), dtype=np.float32))).clip(0)
    weights = np.zeros(len(standard))
    weights[data.row_numbers] = 1 if data.weights is None else data.weights[data.row_numbers]
    totals = np.einsum("i,ij->j", weights, shares) + 1e-3
    return Goal(shares, NAMED["cross_entropy"], np.log(totals / totals.sum()), plain.scaling, values[:, None])
