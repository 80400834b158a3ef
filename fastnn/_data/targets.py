"""Targets, and the weights of rows."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from .._arguments import number
from ..losses import Loss, Task
from .tables import cell, first_where, real_array

PROBABILITY_TOLERANCE = 1e-3


def check_target_names(names: tuple[str, ...] | None, fitted: tuple[str, ...] | None, name: str) -> None:
    """New names may be new targets. A known one in another place is a mistake."""
    for got, want in zip(names or (), fitted or (), strict=False):
        if got != want and got in fitted:  # type: ignore[operator]
            raise ValueError(f"{name} has its columns in another order than before: {got!r} is where {want!r} was")


def target_table(values: Any, name: str, rows: int, loss: Loss, outputs: int, dtype: np.dtype | None) -> np.ndarray:
    """(rows,) int32 labels, or a (rows, outputs) table."""
    array = real_array(values, name, dtype)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), not {array.shape}")
    if len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows, but its X has {rows}")
    table = array[:, None] if array.ndim == 1 else array
    if loss.is_own and table.shape[1]:
        return table
    if loss.task == Task.MULTICLASS and table.shape[1] == 1:
        return _labels(table[:, 0], name, outputs)
    if table.shape[1] != outputs:
        raise ValueError(f"{name} has {table.shape[1]} column(s), but the last layer has {outputs} unit(s)")
    low, high, need = loss.targets
    if need and (index := first_where(array, lambda y: (y < low) | (y > high))) is not None:
        raise ValueError(f"{cell(name, index)} is {array[index]}, but {need}")
    if loss.task == Task.MULTICLASS:
        index = first_where(table, lambda y: abs(y.sum(1, np.float64) - 1) > PROBABILITY_TOLERANCE)
        if index is not None:
            total = table[index].sum(dtype=np.float64)
            raise ValueError(f"{cell(name, index)} sums to {total:g}, but one-hot rows and probabilities sum to 1")
    return table


def _labels(labels: np.ndarray, name: str, classes: int) -> np.ndarray:
    if labels.dtype.kind == "f" or labels.min() < 0 or int(labels.max()) >= classes:
        index = first_where(labels, lambda y: (y < 0) | (y.astype(np.float64) >= classes) | (y % 1 != 0))
        if index is not None:
            allowed = {2: "0 or 1", 3: "0, 1 or 2"}.get(classes, f"whole numbers from 0 to {classes - 1}")
            reason = f"the last layer has {classes} units, so labels must be {allowed}"
            raise ValueError(f"{cell(name, index)} is {labels[index]}, but {reason}")
    return np.require(labels, np.int32, ["C", "A"])


def class_labels(targets: np.ndarray) -> np.ndarray:
    """Each row's class, from labels, probabilities, or the probability of the second of two classes."""
    if targets.ndim == 1:
        return targets
    return (targets[:, 0] >= 0.5).astype(np.int32) if targets.shape[1] == 1 else targets.argmax(1)


def sample_weights(
    values: Any, name: str, rows: int, dtype: np.dtype, *, may_vanish: bool = False
) -> np.ndarray | None:
    if values is None:
        return None
    weights = real_array(values, name, dtype)
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have one value for each of the {rows} rows, but has shape {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"{name}[{weights.argmin()}] is {weights.min()}, but weights cannot be negative")
    if not (may_vanish or weights.any()):
        raise ValueError(f"{name} is zero for every row")
    return np.require(weights.ravel(), dtype, ["C", "A"])


def class_weights(class_weight: Any, totals: np.ndarray) -> np.ndarray:
    """Each class's weight. "balanced" evens out the `totals` of their rows' weights."""
    classes = len(totals)
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, out=np.zeros(classes), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be "balanced" or a dict from class to weight, not {class_weight!r}')
    by_class = np.ones(classes)
    for label, weight in class_weight.items():
        if not isinstance(label, Real | np.bool_) or label not in range(classes):
            raise ValueError(f"class_weight names the class {label!r}, but the classes are 0 to {classes - 1}")
        by_class[int(float(label))] = number(f"class_weight[{label}]", weight, 0)
    return by_class
