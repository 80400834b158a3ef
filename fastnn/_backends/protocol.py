"""What a backend is given, and what it must do. Everything that reaches one has been checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastnn_kernels.plan.layout import Layout
from fastnn_kernels.plan.stages import Form, Objective, Rule

from .._data.device import DeviceFeatures
from .._data.sparse import SparseTable


class Scaling(NamedTuple):
    """Maps a column to (x − offset) × factor, in float64."""

    offset: np.ndarray
    factor: np.ndarray


class Dataset(NamedTuple):
    """The user's own arrays, and which of their rows to use."""

    features: np.ndarray | SparseTable | DeviceFeatures  # (rows, inputs), of any real dtype and strides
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


def delivered(outputs: np.ndarray, loss: float, scaling: Scaling | None) -> tuple[np.ndarray, float]:
    """What `Session.infer` returns, from the network's own outputs."""
    if outputs.size and np.isnan(outputs.max()):
        loss = np.nan
    return outputs / scaling.factor + scaling.offset if scaling and outputs.size else outputs, loss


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
    bfloat16: bool = False  # only on the CPU
    average_every: int | None = None  # steps, where ranks train apart in between

    def largest_batch(self, rows: int) -> int:
        return max(self.batch_rows, rows - (self.batches - 1) * self.batch_rows)


class Trained(NamedTuple):
    loss: float  # the mean over the rows, penalty included
    finite: bool  # whether every parameter and moment still is


class Session(Protocol):
    """A dataset on a device, for as long as one call of the user's lasts."""

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> Trained:
        """Reports the fraction done as it goes."""

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[np.ndarray, float]:
        """The outputs of the first `depth` stages, and the mean loss.

        The outputs have the dataset's target scaling undone, in float64, since float32 would round a small
        spread away beside a large offset. Without a `depth` they have no columns, and without an `objective`
        the loss is 0. A NaN among them makes the loss NaN.
        """

    def differentiate(self, threads: int | None) -> np.ndarray:
        """The (rows, outputs, inputs) derivatives at inference, with no account of any scaling."""


class Backend(Protocol):
    """Trains a network's parameters, perhaps in a copy until `release`. Many threads may infer at once."""

    def __init__(self, layout: Layout, parameters: np.ndarray) -> None: ...

    def open(self, data: Dataset, beside: Any = None) -> Session:
        """The new session may share the arrays that it has in common with the one `beside` it."""

    def save(self, moments: np.ndarray) -> None:
        """Called before a pass, so that `undo` can take it back."""

    def undo(self) -> None: ...

    def current(self) -> np.ndarray:
        """The parameters as they are now, to be read and not kept."""

    def release(self) -> None:
        """Brings the host's parameters and moments up to date, after which the host may change them."""

    @staticmethod
    def serve_together(works: Sequence[Any], threads: int | None) -> None:
        """Runs many fits to their ends, starting them in order. Each is a `work.Work` on this device."""
