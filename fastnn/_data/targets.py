"""Targets, and the weights of rows."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from .._arguments import number
from .tables import cell, first_where, real_array

PROBABILITY_TOLERANCE = 1e-3
_PROBABILITIES = (0, 1, "labels or probabilities between 0 and 1")
_RANGES = {
    "poisson": (0, math.inf, "counts of 0 or more"),
    "binary_cross_entropy": _PROBABILITIES,
    "cross_entropy": _PROBABILITIES,
}


def target_limits(loss: str, labels: bool, outputs: int) -> tuple[float, float]:
    return (0, outputs - 1) if labels else _RANGES.get(loss, (-math.inf, math.inf))[:2]


def target_table(values: Any, name: str, rows: int, loss: str, outputs: int, dtype: np.dtype | None) -> np.ndarray:
    """(rows,) int32 labels, or a (rows, outputs) table."""
    array = real_array(values, name, dtype)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), not {array.shape}")
    if len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows, but its X has {rows}")
    table = array[:, None] if array.ndim == 1 else array
    if loss == "cross_entropy" and table.shape[1] == 1:
        return _labels(table[:, 0], name, outputs)
    if table.shape[1] != outputs:
        raise ValueError(f"{name} has {table.shape[1]} column(s), but the last layer has {outputs} unit(s)")
    if loss in _RANGES:
        low, high, reason = _RANGES[loss]
        if (index := first_where(array, lambda y: (y < low) | (y > high))) is not None:
            raise ValueError(f"{cell(name, index)} is {array[index]}, but {loss!r} needs {reason}")
    if loss == "cross_entropy":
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


def class_weights(class_weight: Any, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each row's weight by its class. "balanced" gives each class, of which there are `counts`, the same total."""
    classes = len(counts)
    if isinstance(class_weight, str) and class_weight == "balanced":
        return (counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)))[labels]
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be "balanced" or a dict from class to weight, not {class_weight!r}')
    by_class = np.ones(classes)
    for label, weight in class_weight.items():
        if not isinstance(label, Real | np.bool_) or label not in range(classes):
            raise ValueError(f"class_weight names the class {label!r}, but the classes are 0 to {classes - 1}")
        by_class[int(float(label))] = number(f"class_weight[{label}]", weight, 0)
    return by_class[labels]
