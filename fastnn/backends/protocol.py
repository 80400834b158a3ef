"""What a backend is given, and what it must do. Everything that reaches one has been checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastnn_kernels.plan.layout import Layout
from fastnn_kernels.plan.stages import Form, Objective, Rule

from ..data.sparse import SparseTable


class Scaling(NamedTuple):
    """Maps a column to (x − offset) × factor, in float64."""

    offset: np.ndarray
    factor: np.ndarray

    def undo(self, scaled: np.ndarray) -> np.ndarray:
        """In float64, since float32 would round a small spread away beside a large offset."""
        values = scaled / self.factor
        values += self.offset
        return values


class Dataset(NamedTuple):
    """The user's own arrays, and which of their rows to use."""

    features: np.ndarray | SparseTable  # (rows, inputs), of any real dtype and strides
    targets: np.ndarray | None = None  # (rows, outputs) likewise, or (rows,) int32 labels
    weights: np.ndarray | None = None  # (rows,), of the network's dtype
    subset: np.ndarray | None = None  # int64 row numbers; None for all
    feature_scaling: Scaling | None = None
    target_scaling: Scaling | None = None

    @property
    def rows(self) -> int:
        return self.features.shape[0] if self.subset is None else len(self.subset)

    @property
    def form(self) -> Form:
        return Form(self.targets is not None and self.targets.ndim == 1, isinstance(self.features, SparseTable))

    def chosen_targets_and_weights(self) -> tuple[np.ndarray, np.ndarray | None]:
        assert self.targets is not None
        rows = slice(None) if self.subset is None else self.subset
        return self.targets[rows], None if self.weights is None else self.weights[rows]


class Pass(NamedTuple):
    """One pass of training over a dataset. The last of the batches takes all the rows that remain."""

    objective: Objective
    rule: Rule
    moments: np.ndarray  # (the rule's moments, layout.size)
    batches: int
    batch_rows: int
    rates: np.ndarray  # float64: one for each batch, or one for all
    first_step: int
    noise_key: int
    # A key from which to shuffle the dataset's rows; or their row numbers in order; or None to take them as they are.
    order: int | np.ndarray | None


class Session(Protocol):
    """A dataset on a device, for as long as one call of the user's lasts."""

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> float:
        """Returns the mean of the rows' losses, penalty included. Reports the fraction done as it goes."""

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[np.ndarray, float]:
        """The outputs of the first `depth` stages, and the mean loss.

        Without a `depth` the outputs have no columns, and without an `objective` the loss is 0.
        """


class Backend(Protocol):
    """Works on a network's parameters in place. Many threads may infer at once, each in its own session."""

    def __init__(self, layout: Layout, parameters: np.ndarray) -> None: ...

    def open(self, data: Dataset) -> Session: ...

    @staticmethod
    def serve_together(works: Sequence[Any], threads: int | None) -> None:
        """Runs many fits to their ends, starting them in order. Each is a `work.Work` on this device."""
