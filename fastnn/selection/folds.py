"""Which rows each fold trains on, and which it is scored on."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import model_selection

from .._arguments import count


@dataclass(frozen=True, eq=False)
class Fold:
    scored: np.ndarray | None = None
    # None for all the other rows in order, so that leave-one-out does not hold rows² numbers.
    trained: np.ndarray | None = None

    def training_rows(self, rows: int) -> np.ndarray | None:
        return self.trained if self.trained is not None or self.scored is None else _others(self.scored, rows)


def make_folds(folds: Any, X: Any, y: Any, stratify: bool, groups: Any, seed: int) -> list[Fold]:
    """`folds` is a number, a scikit-learn splitter, or pairs of training and scored rows."""
    rows = len(y)
    if isinstance(folds, Integral):
        name = "Stratified" * stratify + "Group" * (groups is not None) + "KFold"
        folds = getattr(model_selection, name)(count("folds", folds, 2), shuffle=True, random_state=seed % 2**32)
    if hasattr(folds, "split") and not isinstance(folds, str):
        folds = folds.split(X, y, groups)
    if isinstance(folds, str) or not isinstance(folds, Iterable):
        raise TypeError(f"folds must be a number, a splitter, or pairs of training and scored rows, not {folds!r}")

    made = []
    for index, pair in enumerate(folds):
        trained, scored = (_row_numbers(part, rows, index) for part in pair)
        if np.isin(scored, trained).any():
            raise ValueError(f"fold {index} is scored on rows that it trains on")
        made.append(Fold(scored, None if np.array_equal(trained, _others(scored, rows)) else trained))
    if not made:
        raise ValueError("folds is empty; a generator of folds can be used only once")
    return made


def _row_numbers(part: Any, rows: int, fold: int) -> np.ndarray:
    part = np.asarray(part)
    part = np.flatnonzero(part) if part.dtype == bool and part.shape == (rows,) else part
    if part.ndim != 1 or not part.size or part.dtype.kind not in "iu" or part.min() < 0 or part.max() >= rows:
        raise ValueError(f"each side of fold {fold} must be one or more row numbers from 0 to {rows - 1}")
    return np.array(part, np.int64)


def _others(chosen: np.ndarray, rows: int) -> np.ndarray:
    return np.delete(np.arange(rows), chosen)
