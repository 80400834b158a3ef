"""From a fit's arguments to datasets. Nothing in the model changes until all of them are known to be good."""

import copy
import functools
import threading
from typing import Any

import numpy as np

from .._architecture import Architecture
from .._backends.protocol import Dataset
from .._data.columns import ColumnSummary, summarize
from .._data.splits import hold_out
from .._data.tables import check_names, column_names, for_many_passes
from .._data.targets import check_target_names, class_labels, class_weights, sample_weights, target_table
from .._encoder import Encoder
from .._network import Network, Stream, generator
from .._ranks import ALONE, Ranks
from ..losses import Loss, Task
from ..model import Sequential, checked_features
from ..scalers import Scaler, Statistics
from .options import Options

ONE_ROW_BATCH_NORM = "BatchNorm needs batches of two rows or more, because one row has no variance"
REACH_TOLERANCE = 1e-6


def examples(
    model: Sequential,
    loss: Loss,
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    network: Network | None = None,
    of: str = "",
    **reading: Any,
) -> tuple[Dataset, Network]:
    features, network = checked_features(model, X, f"{of}X", network, **reading)
    architecture, rows = network.architecture, features.shape[0]
    check_target_names(column_names(y), network.target_columns, f"{of}y")
    dtype = None if "targets" in architecture.scalers else architecture.dtype
    targets = target_table(y, f"{of}y", rows, loss, architecture.outputs, dtype)
    if loss.is_own and dtype is None and targets.shape[1] != architecture.outputs:
        widths = f"{of}y has {targets.shape[1]} column(s) for {architecture.outputs} output(s)"
        raise ValueError(f"TargetScale scales each output as its own column of y, but {widths}. Scale y yourself")
    return Dataset(features, targets, sample_weights(weights, f"{of}sample_weight", rows, architecture.dtype)), network


def for_fit(
    model: Sequential, loss: Loss, X: Any, y: Any, options: Options, threads: int | None
) -> tuple[Dataset, Dataset | None, Network]:
    """All the rows, and the validation rows if they were given apart."""
    data, network = examples(model, loss, X, y, options.sample_weight, threads=threads, to_fit=True)
    data, held_out = data._replace(features=for_many_passes(data.features), targets=for_many_passes(data.targets)), None
    if options.validation is not None and options.fraction is None:
        held_out, _ = examples(
            model, loss, *options.validation, network=network, of="validation ", threads=threads, to_fit=True
        )
        if not network.architecture.encodes:
            check_names(column_names(options.validation[0]), column_names(X), "validation X")
        check_target_names(column_names(options.validation[1]), column_names(y), "validation y")
        if loss.is_own and held_out.targets.shape[1] != data.targets.shape[1]:
            raise ValueError(f"validation y has {held_out.targets.shape[1]} columns, and y {data.targets.shape[1]}")
    if options.groups is not None and options.fraction is None:
        raise ValueError("groups keeps rows together when a fraction is held out, so give validation as a fraction")
    return data, held_out, network


def for_step(network: Network, data: Dataset, loss: Loss, ranks: Ranks) -> tuple[Dataset, tuple[float, float]]:
    """The rows scaled, and the limits within which any target is good."""
    architecture, data = network.architecture, network.scaled(data)
    check_trainable(architecture, sum(ranks.gather("the numbers of rows", data.rows)))
    if "targets" not in architecture.scalers or architecture.reach == (-np.inf, np.inf):
        return data, (0, architecture.outputs - 1) if data.form.labels else loss.targets[:2]
    check_reach(architecture, network.statistics["targets"], summarize(data.targets, data.weighted().subset))
    low, high = reachable(architecture, network.statistics["targets"])
    return data, (low.max(), high.min())


def remember_columns(network: Network, columns: tuple[str, ...] | None, targets: tuple[str, ...] | None) -> None:
    network.columns = None if network.architecture.encodes else network.columns or columns  # its encoder has them
    if targets and len(targets) == network.architecture.outputs:
        network.target_columns = targets


def labels_of(data: Dataset, loss: Loss) -> np.ndarray | None:
    """Each row's class, if the model chooses one class for a row."""
    chooses = loss.task == Task.MULTICLASS or (loss.task == Task.BINARY and data.targets.shape[1] == 1)
    return class_labels(data.targets) if chooses else None


class Split:
    """The rows to train on, with their final weights, and those to validate on. Networks may share one."""

    def __init__(
        self,
        data: Dataset,
        held_out: Dataset | None,
        loss: Loss,
        options: Options,
        seed: int,
        *,
        classes: int,
        groups: np.ndarray | None = None,
        first_rows: int | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        labels = labels_of(data, loss) if options.fraction or options.class_weight is not None else None
        if options.fraction:
            rows = data.row_numbers
            own = [None if values is None else values[rows] for values in (labels, groups)]
            kept, held = hold_out(
                len(rows), options.fraction, own[0], generator(seed, Stream.VALIDATION), own[1], first_rows
            )
            data, held_out = data._replace(subset=rows[kept]), data._replace(subset=rows[held])
        ranks.agree("kind of validation", "none" if held_out is None else "some")
        if options.class_weight is not None:
            data = _weighed_by_class(data, labels, classes, options.class_weight, ranks)
        for purpose, side in (("training", data), ("validation", held_out)):
            if side and not side.weighted().rows:
                raise ValueError(f"every {purpose} row has a weight of zero")
        self.data, self.held_out, self._ranks = data, held_out, ranks
        self.rows = sum(ranks.gather("the numbers of rows", data.rows))
        self._summaries: dict[str, ColumnSummary] = {}
        self._statistics: dict[Scaler, Statistics] = {}
        self._encoded: dict[Any, tuple[Split, Encoder]] = {}
        self._encoding = threading.Lock()

    def encoded(self, network: Network, seed: int, threads: int | None) -> tuple["Split", Network]:
        """Fits an `Encode` that awaits it. Returns these rows as that encodes them, and the network that has it."""
        if not network.awaits_encoder:
            return self, network
        if self._ranks.size > 1:
            raise ValueError(
                "Encode is fitted in one process: first fit a sample of the rows with epochs=0 and no comm"
            )
        layers, dtype = network.architecture.layers, network.architecture.dtype
        with self._encoding:
            if (key := (layers[0], dtype)) not in self._encoded:
                self._encoded[key] = self._encoded_by(*key, threads)
        split, encoder = self._encoded[key]
        return split, network.carried_to(Network.of(layers, network.inputs, dtype, encoder), seed)

    def _encoded_by(self, layer: Any, dtype: np.dtype, threads: int | None) -> tuple["Split", Encoder]:
        table, rows, split = self.data.features, self.data.weighted().row_numbers, copy.copy(self)
        encoder = Encoder.fitted(table, rows, layer.bins_for(len(rows)), threads)
        split.data = self.data._replace(features=encoder.positions(table, dtype, threads))
        if held_out := self.held_out:
            own = (
                split.data.features
                if held_out.features is table
                else encoder.positions(held_out.features, dtype, threads)
            )
            split.held_out = held_out._replace(features=own)
        split._encoded = {}  # or it would hold itself  # noqa: SLF001
        return split, encoder

    def fitted(self, network: Network) -> tuple[Dataset, Dataset | None]:
        """Gives the scalers that have no statistics those of the training rows. Returns both sides, scaled."""
        architecture = network.architecture
        check_trainable(architecture, self.rows)
        missing = {
            side: self._fit(network.scaler(side)) for side in architecture.scalers if side not in network.statistics
        }
        if "targets" in architecture.scalers and architecture.reach != (-np.inf, np.inf):
            check_reach(architecture, {**network.statistics, **missing}["targets"], self._summary("targets"))
        network.set_statistics(missing)
        return network.scaled(self.data), self.held_out and network.scaled(self.held_out)

    def _fit(self, scaler: Scaler) -> Statistics:
        if scaler not in self._statistics:
            self._statistics[scaler] = scaler.fitted(self._summary(str(scaler.scales)))
        return self._statistics[scaler]

    def _summary(self, side: str) -> ColumnSummary:
        if side not in self._summaries:
            own = summarize(self.data.features if side == "inputs" else self.data.targets, self.data.weighted().subset)
            self._summaries[side] = functools.reduce(ColumnSummary.joined, self._ranks.gather("a scaler", own))
        return self._summaries[side]


def _weighed_by_class(data: Dataset, labels: np.ndarray | None, classes: int, by_class: Any, ranks: Ranks) -> Dataset:
    if labels is None:
        raise ValueError("class_weight needs a model that chooses one class for each row; use sample_weight")
    rows = data.row_numbers
    totals = np.bincount(labels[rows], None if data.weights is None else data.weights[rows], max(2, classes))
    weights = class_weights(by_class, np.sum(ranks.gather("the classes' weights", totals), 0))[labels]
    return data._replace(weights=weights if data.weights is None else weights * data.weights)


def check_trainable(architecture: Architecture, rows: int) -> None:
    if not architecture.layout.size:
        raise ValueError("the model has nothing to learn: add a Dense layer")
    if architecture.training.spans_batch and rows == 1:
        raise ValueError(ONE_ROW_BATCH_NORM)


def reachable(architecture: Architecture, statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest prediction, in the user's units."""
    low, high = architecture.reach
    offset, spread = statistics
    return offset + (low - REACH_TOLERANCE) * spread, offset + (high + REACH_TOLERANCE) * spread


def check_reach(architecture: Architecture, statistics: Statistics, targets: ColumnSummary) -> None:
    low, high = reachable(architecture, statistics)
    if (beyond := (targets.minimum < low) | (targets.maximum > high)).any():
        at = beyond.argmax()
        raise ValueError(
            f"y runs from {targets.minimum[at]:g} to {targets.maximum[at]:g} in column {at}, but the last activation "
            f"is bounded, so after TargetScale it gives only {low[at]:.4g} to {high[at]:.4g}. Remove the activation, "
            "or give TargetScale a mean and std that fit it, such as TargetScale(0, y.std()) for positive targets"
        )
