"""TabularRegressor."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from .._backends.protocol import Dataset
from .._data.columns import summarize
from .._data.tables import column_names, real_array
from .._data.targets import sample_weights
from ..losses import NAMED
from ..scalers import Statistics
from . import recipe
from .base import BaseTabular
from .training import DTYPE


class TabularRegressor(RegressorMixin, BaseTabular):
    def __init__(
        self,
        effort: str = "fast",
        *,
        coverage: float | None = None,
        random_state: Any = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.effort, self.coverage, self.random_state = effort, coverage, random_state
        self.threads, self.device = threads, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        seed, table = self._begin(), self._table(X)
        targets = real_array(y, "y").reshape(table.shape[0], -1)
        data = Dataset(table, targets, sample_weights(sample_weight, "sample_weight", len(targets), DTYPE)).weighted()
        summary = summarize(targets, data.subset)
        scaling = Statistics.of(summary.mean, np.sqrt(summary.variance), targets.shape[1], "y")
        problem = self._problem(data, seed, NAMED["mse"], np.zeros(targets.shape[1]), scaling)
        return self._adopt(problem.trained(recipe.members_for(self.effort, problem)))

    def predict(self, X: Any) -> np.ndarray:
        return self._mean(self._networks(), self._positions(X))[:, 0]
