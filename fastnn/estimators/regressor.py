"""MLPRegressor."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy.special import xlogy
from sklearn import neural_network
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import column_or_1d

from fastnn_kernels.graph.steps import Objective

from .._arguments import choice, number
from .._backends.protocol import Dataset
from .._data.targets import target_table
from ..activations import ActivationLike
from ..losses import NAMED, Task
from .base import BaseMLP, ChecksTargets, Targets, is_stochastic

FORMULAS = {
    "squared_error": "half_squared_error",
    "poisson": "poisson",
    "absolute_error": "mae",
    "huber": "huber",
    "quantile": "quantile",
}


@dataclass(repr=False, eq=False)
class _Loss:
    """On its own, so that it is the first positional parameter."""

    loss: str = "squared_error"


@dataclass(repr=False, eq=False)
class MLPRegressor(ChecksTargets, RegressorMixin, BaseMLP, _Loss):
    """scikit-learn's `MLPRegressor`, with the same parameters, methods and fitted attributes.

    It also takes `dropout`, `batch_norm`, `stop_on`, `threads`, `device`, any of fastnn's activations,
    and the losses "absolute_error", "huber" and "quantile". docs/scikit-learn.md describes them, and
    lists the differences.
    """

    hidden_layer_sizes: Any = (100,)
    activation: ActivationLike = "relu"
    _: KW_ONLY
    quantile: float = 0.5

    _original = neural_network.MLPRegressor
    _task = Task.REGRESSION

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on these rows."""
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        """The (rows,) predictions, or (rows, targets) if there are several."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _check_parameters(self) -> None:
        super()._check_parameters()
        choice("loss", self.loss, FORMULAS)
        number("quantile", self.quantile, 0, 1, "()")

    def _targets(self, y: Any, *, first: bool, incremental: bool) -> Targets:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        outputs = 1 if y.ndim == 1 else y.shape[1]
        y = y.astype(np.float64) if y.dtype == object else y
        table = target_table(y, "y", y.shape[0], NAMED["poisson" if self.loss == "poisson" else "mse"], outputs, None)
        return Targets(table, outputs, "exp" if self.loss == "poisson" else "identity")

    def _objective(self, outputs: int) -> Objective:
        if self.loss == "poisson":
            return Objective("poisson", from_logits=True)
        # scikit-learn reports the mean over the targets, and follows the gradient of their sum.
        return Objective(FORMULAS[self.loss], (float(self.quantile),) * (self.loss == "quantile"), reported=1 / outputs)

    def _loss_constant(self, data: Dataset) -> float:
        """What makes the Poisson loss half the deviance, which is zero for a perfect fit."""
        if self.loss != "poisson":
            return 0.0
        targets, weights = data.weighted().chosen()
        by_row = (xlogy(targets := targets.astype(np.float64), targets) - targets).sum(1)
        return float(np.sum(by_row if weights is None else by_row * weights) / data.rows)

    def _specimen_targets(self) -> np.ndarray:
        return np.zeros((1, self.n_outputs_))
