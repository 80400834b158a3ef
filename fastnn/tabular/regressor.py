"""TabularRegressor."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from .._arguments import number
from .._backends.protocol import Dataset
from .._data.tables import column_names, for_many_passes, real_array
from .._data.targets import sample_weights
from .._network import check_arrays
from . import goals, intervals, recipe
from .base import BaseTabular, described
from .training import DTYPE


class TabularRegressor(RegressorMixin, BaseTabular):
    """Predicts one number or several for each row of a raw table, with text, gaps and dates as they were read.

    `effort` is "fast" or "thorough". With a `coverage`, such as 0.9, some rows are set aside to calibrate
    `predict_interval`. docs/tables.md says what each kind of column gets.
    """

    _FITTED = (*BaseTabular._FITTED, "_intervals", "_is_flat")  # noqa: SLF001
    _intervals: intervals.Intervals | None
    _is_flat: bool  # whether y had one dimension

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns the columns' encoding, chooses the networks, and trains them."""
        seed, table = self._begin(), self._table(X)
        coverage = None if self.coverage is None else number("coverage", self.coverage, 0, 1, "()")
        given = _targets(y, table.shape[0])
        targets = for_many_passes(given.reshape(len(given), -1))
        data = Dataset(table, targets, sample_weights(sample_weight, "sample_weight", len(given), DTYPE)).weighted()
        if coverage:
            kept, held = intervals.set_aside(data.row_numbers, coverage, seed)
            data = data._replace(subset=kept)

        problem = self._problem(data, seed)
        members, bounds = problem.trained(recipe.members_for(self.effort, problem, goals.mean(problem.data))), None
        for member in members:
            member.target_columns = column_names(y)
        if coverage:
            bounds = intervals.calibrated(problem, targets - self._mean(members, problem.data.features), held, coverage)
        return self._adopt(members, _intervals=bounds, _is_flat=given.ndim == 1)

    def predict(self, X: Any) -> np.ndarray:
        """(rows,), or (rows, targets) if y had two dimensions."""
        predictions = self._mean(self._networks(), self._positions(X))
        return predictions[:, 0] if self._is_flat else predictions

    def predict_interval(self, X: Any) -> np.ndarray:
        """(rows, 2), or (rows, targets, 2): low and high bounds that hold for the share `coverage` of new rows."""
        networks, positions = self._networks(), self._positions(X)
        if self._intervals is None:
            raise ValueError("predict_interval needs a model that was fitted with a coverage, such as coverage=0.9")
        bounds = self._intervals.around(
            self._mean(networks, positions), self._mean([self._intervals.spread], positions)
        )
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    def _plain_parameters(self) -> dict[str, Any]:
        return super()._plain_parameters() | {"coverage": self.coverage and float(self.coverage)}

    def _describe_fit(self) -> dict[str, Any]:
        bounds = self._intervals and {
            "spread": described(self._intervals.spread),
            "multiples": self._intervals.multiples,
        }
        return {"intervals": bounds, "is_flat": self._is_flat}

    def _restore_fit(self, fitted: Mapping[str, Any], outputs: int, network: Any) -> dict[str, Any]:
        if bounds := fitted["intervals"]:
            bounds = intervals.Intervals(network(bounds["spread"]), bounds["multiples"])
            check_arrays({"multiples": bounds.multiples}, {"multiples": (outputs, 2)}, np.dtype(np.float64))
            if bounds.spread.architecture.outputs != outputs:
                raise ValueError("its networks do not have the same outputs")
        return {"_intervals": bounds or None, "_is_flat": bool(fitted["is_flat"]) and outputs == 1}


def _targets(y: Any, rows: int) -> np.ndarray:
    if y is None:
        raise ValueError("TabularRegressor requires y to be passed, but the target y is None")
    targets = real_array(y, "y")
    if targets.ndim not in (1, 2) or not targets.size:
        raise ValueError(f"y must have shape (rows,) or (rows, targets), not {targets.shape}")
    if len(targets) != rows:
        raise ValueError(f"y has {len(targets)} rows, but X has {rows}")
    return targets
