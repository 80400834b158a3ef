"""From a fit's arguments to datasets. Nothing in the model changes until all of them are known to be good."""

from collections.abc import Callable
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from . import losses
from ._arguments import number
from ._backends.group import ALONE, Group
from ._backends.protocol import Dataset
from ._data.columns import ColumnSummary, summarize
from ._data.splits import hold_out
from ._data.tables import check_names, column_names, for_many_passes
from ._data.targets import class_labels, class_weights, sample_weights, target_table
from .losses import LossLike
from .model import Sequential
from .network import Network, Stream, generator
from .scalers import Statistics

ONE_ROW_BATCH_NORM = "BatchNorm needs batches of two rows or more, because one row has no variance"


def examples(
    model: Sequential,
    loss: LossLike,
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    network: Network | None = None,
    prefix: str = "",
) -> tuple[Dataset, Network]:
    features, network = model._features(X, f"{prefix}X", network)
    scales_targets = network.target_scaler is not None
    losses.check_fits(loss, model._last_activation(), scales_targets)
    rows, dtype = features.shape[0], model.dtype
    targets = target_table(y, f"{prefix}y", rows, str(loss), network.outputs, None if scales_targets else dtype)
    return Dataset(features, targets, sample_weights(weights, f"{prefix}sample_weight", rows, dtype)), network


def labels_of(data: Dataset, model: Sequential, loss: LossLike) -> np.ndarray | None:
    """Each row's class, if the model chooses one class for a row."""
    assert data.targets is not None
    binary = loss == "binary_cross_entropy" or model._last_activation() == "threshold"
    return class_labels(data.targets) if loss == "cross_entropy" or (binary and data.targets.shape[1] == 1) else None


def for_fit(
    model: Sequential,
    loss: LossLike,
    X: Any,
    y: Any,
    sample_weight: Any,
    class_weight: Any,
    validation: Any,
    group: Group = ALONE,
) -> tuple[Dataset, Dataset | None, Network]:
    """The rows to train on and to validate on, not yet scaled."""
    data, network = examples(model, loss, X, y, sample_weight)
    assert data.targets is not None
    data = data._replace(features=for_many_passes(data.features), targets=for_many_passes(data.targets))
    held_out = None
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        held_out, _ = examples(model, loss, *validation, network=network, prefix="validation ")
        check_names(column_names(validation[0]), column_names(X), "validation X")
    elif isinstance(validation, Real):
        data, held_out = split(data, model, loss, number("validation", validation, 0, 1, "()"))
    elif validation is not None:
        raise TypeError("validation must be a fraction, (X, y) or (X, y, sample_weight)")
    group.agree("kind of validation", "none" if held_out is None else "some")
    if class_weight is not None:
        data = weigh_classes(data, network, labels_of(data, model, loss), class_weight, group)
    return data, held_out, network


def split(data: Dataset, model: Sequential, loss: LossLike, fraction: float) -> tuple[Dataset, Dataset]:
    labels, rows = labels_of(data, model, loss), np.arange(data.rows) if data.subset is None else data.subset
    rng = generator(model.seed, Stream.VALIDATION)
    kept, held = hold_out(data.rows, fraction, None if labels is None else labels[rows], rng)
    return data._replace(subset=rows[kept]), data._replace(subset=rows[held])


def weigh_classes(
    data: Dataset, network: Network, labels: np.ndarray | None, class_weight: Any, group: Group = ALONE
) -> Dataset:
    if labels is None:
        raise ValueError("class_weight needs a model that chooses one class for each row; use sample_weight")
    counts = np.bincount(labels if data.subset is None else labels[data.subset], minlength=max(2, network.outputs))
    weights = class_weights(class_weight, labels, np.sum(group.gather("the classes' counts", counts), 0))
    weights = weights if data.weights is None else weights * data.weights
    return data._replace(weights=sample_weights(weights, "the weight by class", len(weights), network.layout.dtype))


def missing_statistics(
    network: Network, data: Dataset, summarize: Callable[..., ColumnSummary] = summarize, group: Group = ALONE
) -> dict[int, Statistics]:
    """Statistics of the training rows, for the scalers that have none."""
    tables = {network.input_scaler: data.features, network.target_scaler: data.targets}
    return {
        index: scaler.fitted(reduce(ColumnSummary.joined, group.gather("a scaler", summarize(table, data.subset))))
        for index, scaler in network.scalers.items()
        if index not in network.statistics and (table := tables[index]) is not None
    }


def check_together(network: Network, data: Dataset, X: Any, group: Group) -> None:
    group.agree("columns", (column_names(X), network.layout.inputs))
    check_trainable(network, sum(group.gather("the numbers of rows", data.rows)))


def check_trainable(network: Network, rows: int) -> None:
    if not network.layout.size:
        raise ValueError("the model has nothing to learn: add a Dense layer")
    if network.normalizes_batches and rows == 1:
        raise ValueError(ONE_ROW_BATCH_NORM)
