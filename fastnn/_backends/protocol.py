"""What a backend is given, and what it must do. Everything that reaches one has been checked."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from fastnn_kernels.cpu.schedule.batching import Form
from fastnn_kernels.formulas.hashing import GOLDEN
from fastnn_kernels.graph.steps import Objective, Rule
from fastnn_kernels.graph.tensors import Tensor

from .._architecture import Architecture
from .._data.device import DeviceFeatures
from .._data.sparse import SparseTable
from .._data.tables import all_finite
from .._ranks import Ranks

Run = TypeVar("Run")
Report = Callable[[float], None]  # of the fraction that is done


class Scaling(NamedTuple):
    """Maps a column to (x − offset) × factor, in float64."""

    offset: np.ndarray
    factor: np.ndarray


class Dataset(NamedTuple):
    """The user's own arrays, and which of their rows to use."""

    features: Any  # a (rows, inputs) array of any real dtype and strides, a `SparseTable` or `DeviceFeatures`
    targets: Any = None  # (rows, outputs) likewise, or (rows,) int32 labels
    weights: np.ndarray | None = None  # (rows,)
    subset: np.ndarray | None = None  # int64 row numbers; None for all
    feature_scaling: Scaling | None = None
    target_scaling: Scaling | None = None

    @property
    def rows(self) -> int:
        return self.features.shape[0] if self.subset is None else len(self.subset)

    @property
    def row_numbers(self) -> np.ndarray:
        return np.arange(self.rows) if self.subset is None else self.subset

    @property
    def form(self) -> Form:
        return Form(self.targets is not None and self.targets.ndim == 1, isinstance(self.features, SparseTable))

    def chosen(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets and the weights of its rows."""
        return self.targets[self.row_numbers], None if self.weights is None else self.weights[self.row_numbers]

    def weighted(self) -> "Dataset":
        """Without the rows of weight 0."""
        if self.weights is None or self.weights.all():
            return self
        return self._replace(subset=self.row_numbers[self.weights[self.row_numbers] > 0])

    def entries(self) -> np.ndarray | None:
        """What to read at each position: a row's number; or ~number, for that row with no weight. None for all rows.

        A row of weight 0 keeps its place, but a weighted row stands in for it there. So its own values
        cannot overflow, nor reach batch norm.
        """
        if (stand_ins := self.weighted()) is self or not stand_ins.rows:
            return self.subset
        entries = self.row_numbers.copy()
        places = np.flatnonzero(self.weights[entries] == 0)  # type: ignore[index]
        entries[places] = ~stand_ins.row_numbers[np.linspace(0, stand_ins.rows, len(places), False, dtype=np.int64)]
        return entries

    def checksum(self) -> int:
        """Of the targets, the weights and a sample of the rows."""
        sample = self.features[:: 1 + self.rows // 256] if isinstance(self.features, np.ndarray) else None
        total = 0
        for part in (sample, self.targets, self.weights, self.subset):
            total = total if part is None else zlib.crc32(np.ascontiguousarray(part, np.float64).data, total)
        return total


class Plan(NamedTuple):
    """Some epochs of training. The last of an epoch's batches takes all the rows that remain."""

    epochs: int
    objective: Objective
    rule: Rule
    batches: int
    batch_rows: int
    rates: np.ndarray  # float64: one for each step, or one for all
    shuffle: bool | np.ndarray  # whether to draw each epoch's order from `shuffle_key`; or the orders, of positions
    precision: str | None = None  # of the factors of large products
    average_every: int | None = None  # steps, where ranks train apart in between

    def largest_batch(self, rows: int) -> int:
        return max(self.batch_rows, rows - (self.batches - 1) * self.batch_rows)

    def of_epoch(self, index: int) -> "Plan":
        rates = self.rates if len(self.rates) == 1 else self.rates.reshape(self.epochs, -1)[index]
        shuffle = self.shuffle if isinstance(self.shuffle, bool) else self.shuffle[index, None]
        return self._replace(epochs=1, rates=rates, shuffle=shuffle)


def shuffle_key(counters: Any) -> int:
    return (counters.shuffle_key + counters.epochs * GOLDEN) % 2**32


def delivered(outputs: np.ndarray, loss: float, scaling: Scaling | None) -> tuple[np.ndarray, float]:
    """What `Session.infer` returns, from the network's own outputs."""
    if outputs.size and np.isnan(outputs.max()):
        loss = np.nan
    return outputs / scaling.factor + scaling.offset if scaling and outputs.size else outputs, loss


class Session(Protocol):
    """A dataset on a device, for as long as one call of the user's lasts."""

    rows: int

    def train(self, plan: Plan, state: Any, threads: int | None, report: Report) -> tuple[float, bool]:
        """One epoch, which it does not count: its loss, and whether every parameter and moment is still finite."""

    def calibrate(self, threads: int | None) -> None:
        """Gives batch norm the statistics of these rows."""

    def infer(
        self, output: Tensor | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        """A tensor of the inference graph, and the mean loss without penalties.

        The outputs have the dataset's target scaling undone, in float64, since float32 would round a small
        spread away beside a large offset. Without an `output` they have no columns, and without an `objective`
        the loss is 0. A NaN among them makes the loss NaN.
        """

    def differentiate(self, threads: int | None) -> np.ndarray:
        """The (rows, outputs, inputs) derivatives at inference, with no account of any scaling."""


class Backend:
    """A network on a device. As it stands here it works in the host's own arrays. Many threads may infer at once."""

    def __init__(self, architecture: Architecture, parameters: np.ndarray, device: str) -> None:
        self.architecture, self.parameters = architecture, parameters

    @staticmethod
    def check_device(device: str) -> None:
        """Raises an error that says what to do, if this machine cannot use it."""

    @staticmethod
    def check_precision(precision: str) -> None:
        raise ValueError(f"precision={precision!r} needs a float32 model, on a device that has that precision")

    def open(self, data: Dataset, beside: Any = None) -> Session:
        """The new session may share the arrays that it has in common with the one `beside` it."""
        raise NotImplementedError

    def loop(self, ranks: Ranks) -> Any:
        """A `Loop` for one run."""
        raise NotImplementedError

    def predictor(self, scalings: tuple[Scaling | None, Scaling | None]) -> Any:
        """What predicts a few rows quickly, if this device has that."""

    def stepper(self, *arguments: Any) -> Any:
        """Likewise for an update."""

    def predict_on_device(self, data: Dataset, output: Tensor) -> tuple[Any, bool]:
        """The outputs of `Session.infer` as an array with `__cuda_array_interface__`, and whether one is NaN."""
        raise ValueError('keep_on_device=True needs device="cuda"')

    def apply(self, gradient: np.ndarray, rule: Rule, rates: np.ndarray, state: Any) -> None:
        """One update, which it does not count, by a gradient that is laid out as the parameters are."""
        raise NotImplementedError

    def current(self) -> np.ndarray:
        """The parameters as they are now, to be read and not kept."""
        return self.parameters

    def release(self) -> None:
        """Brings the host's parameters and moments up to date, after which the host may change them."""

    def penalty(self) -> float:
        """The L1 and L2 terms of the loss."""
        total, layout = 0.0, self.architecture.layout
        for parameter in self.architecture.inference.parameters:
            if parameter.l1 or parameter.l2:
                weights = layout.segments[parameter.name].view(self.current()).astype(np.float64)
                with np.errstate(over="ignore", invalid="ignore"):
                    total += parameter.l1 * np.abs(weights).sum() + parameter.l2 * np.square(weights).sum()
        return float(total)

    def is_finite(self, state: Any) -> bool:
        return all_finite(self.parameters) and all_finite(state.moments)

    @staticmethod
    def share_out(
        starts: Sequence[Callable[[], Run]],
        complete: Callable[[list[Run], int | None], None],
        threads: int | None,
        cancel: Callable[[], None],
    ) -> None:
        """Starts many runs, in order, and has `complete` take those that should run side by side to their ends."""
        for start in starts:
            complete([start()], threads)


def require_host(data: Dataset) -> None:
    if isinstance(data.features, DeviceFeatures):
        raise ValueError('X is on the GPU: use device="cuda", or copy it to the host')
