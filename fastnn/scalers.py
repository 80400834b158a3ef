"""Layers that map each column to (x − offset) / spread, with statistics that are fitted once."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnn_kernels.graph.tensors import Tensor

from ._architecture import Layer, Scope
from ._arguments import description, settle
from ._data.columns import ColumnSummary
from ._data.tables import real_array


class Statistics(NamedTuple):
    offset: np.ndarray
    spread: np.ndarray

    @staticmethod
    def of(offset: ArrayLike, spread: ArrayLike, width: int, owner: str) -> "Statistics":
        """Float64 copies with a value for each column. A spread of zero, a constant column's, becomes 1."""
        for values in (offset, spread):
            if np.shape(values) not in ((), (1,), (width,)):
                raise ValueError(f"{owner} has statistics of shape {np.shape(values)} for {width} columns")
        offsets, spreads = (np.broadcast_to(values, width).astype(np.float64) for values in (offset, spread))
        if not (np.isfinite(offsets).all() and np.isfinite(spreads).all()):
            raise ValueError(f"{owner} cannot scale values this large: their statistics overflow float64")
        if (spreads < 0).any():
            raise ValueError(f"{owner} was given a negative spread for column {np.argmin(spreads)}")
        return Statistics(offsets, np.where(spreads < np.finfo(np.float64).tiny, 1, spreads))


class Scaler(Layer):
    """It adds nothing to the graph: rows are scaled in float64 as they are read, and as they are written."""

    scales = "inputs"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x

    def ending(self, earlier: str) -> str:
        return earlier

    @property
    def is_given(self) -> bool:
        return None not in vars(self).values()

    def given(self, width: int) -> Statistics | None:
        raise NotImplementedError

    def fitted(self, columns: ColumnSummary) -> Statistics:
        name = type(self).__name__
        if columns.rows < 2:
            raise ValueError(
                f"{name} keeps the statistics of its first fit, and one row has no spread. "
                f"Fit on more rows first, or give it its statistics: {name}({'=..., '.join(vars(self))}=...)"
            )
        with np.errstate(over="ignore"):
            offset, spread = self._measured(columns)
        return Statistics.of(offset, np.where(columns.varies, spread, 0), len(offset), name)

    def _measured(self, columns: ColumnSummary) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _settle_pair(self, **pair: Any) -> None:
        if sum(values is None for values in pair.values()) == 1:
            raise ValueError(f"give {type(self).__name__} both {' and '.join(pair)}, or neither")
        for name, values in pair.items():
            if values is not None:
                settle(self, **{name: tuple(real_array(values, name).astype(np.float64).ravel().tolist())})


@description
class _ByDeviation(Scaler):
    mean: ArrayLike | None = None
    std: ArrayLike | None = None

    def __post_init__(self) -> None:
        self._settle_pair(mean=self.mean, std=self.std)

    def given(self, width: int) -> Statistics | None:
        if self.mean is None or self.std is None:
            return None
        return Statistics.of(self.mean, self.std, width, type(self).__name__)

    def _measured(self, columns: ColumnSummary) -> tuple[np.ndarray, np.ndarray]:
        return columns.mean, np.sqrt(columns.variance)


class Standardize(_ByDeviation):
    """Gives each input mean 0 and standard deviation 1. It goes first."""


class TargetScale(_ByDeviation):
    """The network learns standardised targets, and predicts in the user's units. It goes last."""

    scales = "targets"


@description
class MinMax(Scaler):
    """Maps each input's range to [0, 1]. It goes first."""

    minimum: ArrayLike | None = None
    maximum: ArrayLike | None = None

    def __post_init__(self) -> None:
        self._settle_pair(minimum=self.minimum, maximum=self.maximum)

    def given(self, width: int) -> Statistics | None:
        if self.minimum is None or self.maximum is None:
            return None
        return Statistics.of(self.minimum, np.subtract(self.maximum, self.minimum), width, "MinMax")

    def _measured(self, columns: ColumnSummary) -> tuple[np.ndarray, np.ndarray]:
        return columns.minimum, columns.maximum - columns.minimum
