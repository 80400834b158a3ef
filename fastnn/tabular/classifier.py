"""TabularClassifier."""

import datetime
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .._backends.protocol import Dataset
from .._data.frames import first_null
from .._data.raw import Coded, from_values
from .._data.tables import is_frame
from .._data.targets import class_weights, sample_weights
from .._data.values import measured
from . import goals, recipe
from .base import BaseTabular
from .training import DTYPE


class TabularClassifier(ClassifierMixin, BaseTabular):
    """Classifies the rows of a raw table, with text, gaps and dates as they were read.

    `effort` is "fast" or "thorough". `class_weight` is "balanced", or a dict from label to weight.
    docs/tables.md says what each kind of column gets.
    """

    _FITTED = (*BaseTabular._FITTED, "classes_")  # noqa: SLF001

    def __init__(
        self,
        effort: str = "fast",
        *,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: Any = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.effort, self.class_weight, self.random_state = effort, class_weight, random_state
        self.threads, self.device = threads, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns the columns' encoding, chooses the networks, and trains them."""
        seed, table = self._begin(), self._table(X)
        classes, labels = _labels(y, table.shape[0])
        weights = sample_weights(sample_weight, "sample_weight", len(labels), DTYPE)
        if self.class_weight is not None:
            by_class = class_weights(self._by_position(classes), np.bincount(labels, weights, len(classes)))[labels]
            weights = by_class if weights is None else by_class * weights
            if not weights.any():
                raise ValueError("class_weight leaves every row with a weight of zero")
        problem = self._problem(Dataset(table, labels, weights).weighted(), seed)
        members = recipe.members_for(self.effort, problem, goals.classes(problem.data, len(classes)))
        return self._adopt(problem.trained(members), classes_=classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes), in the order of `classes_`."""
        probabilities = self._mean(self._networks(), self._positions(X))
        return probabilities / probabilities.sum(1, keepdims=True)  # to float64's precision, as scorers expect

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest label."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _by_position(self, classes: np.ndarray) -> Any:
        if not isinstance(self.class_weight, Mapping):
            return self.class_weight
        positions = {label: position for position, label in enumerate(classes.tolist())}
        # A fold may lack a class, so only a key that leaves some class without one is taken for a mistake.
        if (
            unknown := [label for label in self.class_weight if label not in positions]
        ) and positions.keys() - self.class_weight:
            raise ValueError(f"class_weight names {unknown[0]!r}, which is not among the labels of y")
        return {positions[label]: weight for label, weight in self.class_weight.items() if label in positions}

    def _export_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes_.tolist()}

    def _plain_parameters(self) -> dict[str, Any]:
        if self.classes_.dtype.kind in "OS" and not isinstance(label := self.classes_[0], str):
            raise ValueError(f"a file cannot hold labels such as {label!r:.40}; fit on their text, or use pickle")
        by_class = self._by_position(self.classes_)
        by_class = (
            [[position, float(x)] for position, x in by_class.items()] if isinstance(by_class, dict) else by_class
        )
        return super()._plain_parameters() | {"class_weight": by_class}

    def _describe_fit(self) -> dict[str, Any]:
        classes, kind = self.classes_, self.classes_.dtype.kind
        labels = (classes.view(np.int64) if kind in "mM" else classes).tolist()
        return {"labels": labels, "label_dtype": kind if kind in "US" else classes.dtype.str}

    def _restore_fit(self, fitted: Mapping[str, Any], outputs: int, network: Any) -> dict[str, Any]:
        if not re.fullmatch(r"[US]|[<>|]([biuf]\d|O|[mM]8\[\w+\])", fitted["label_dtype"]):
            raise ValueError("its labels have no dtype that a fit gives")
        classes = np.array(fitted["labels"], fitted["label_dtype"])
        if classes.shape != (outputs,):
            raise ValueError(f"it has {len(classes)} labels for {outputs} outputs")
        if isinstance(self.class_weight, list):
            self.class_weight = {classes.tolist()[position]: weight for position, weight in self.class_weight}
        return {"classes_": classes}


def _labels(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes in order, and each row's number among them."""
    if y is None:
        raise ValueError("TabularClassifier requires y to be passed, but the target y is None")
    gap = first_null(y) if is_frame(y) else np.argmax(y.mask) if np.ma.is_masked(y) else None
    if gap is not None:
        raise ValueError(f"y[{gap}] is a missing value; drop its row")
    # NumPy would turn a list's other values into text, if it has any.
    array = np.asarray(y, object if isinstance(y, list | tuple) and any(isinstance(x, str) for x in y) else None)
    array = array.astype(object) if array.dtype.kind == "T" else array
    array = array if array.ndim == 1 else column_or_1d(array, warn=True)
    if len(array) != rows:
        raise ValueError(f"y has {len(array)} rows, but X has {rows}")
    if array.dtype == object:  # sorting every row's text would take longer than a small fit
        codes, values, _ = column if isinstance(column := from_values(array), Coded) else (np.arange(rows), array, 0)
    else:
        values, codes = np.unique(array, return_inverse=True)
    if gaps := [code for code, value in enumerate(values) if measured(value)[0] is None]:
        raise ValueError(f"y[{np.isin(codes, gaps).argmax()}] is NaN or a missing value; drop its row")
    if len({isinstance(value, str) for value in values}) > 1:
        raise ValueError("y mixes text with other labels")
    if array.dtype == object:
        is_date = isinstance(values[0], datetime.date) and not getattr(values[0], "tzinfo", None)
        values = np.array(values, object if isinstance(values[0], str) else "M8" if is_date else None)
    classes, order = np.unique(values, return_inverse=True)
    if classes.dtype.kind in "fc":
        check_classification_targets(classes[:20])
        check_classification_targets(classes[classes != np.round(classes)][:1])
    if len(classes) < 2:
        raise ValueError(f"y has one class, {classes.tolist()[0]!r}, and a classifier needs two or more")
    return classes, order[codes].astype(np.int32)
