"""A fold's score from its outputs: accuracy or R², or any of scikit-learn's scorers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.utils import _safe_indexing  # documented and public, despite its name

from .._data.columns import summarize
from .._data.targets import class_labels
from ..metrics import classifies, r2
from ..model import Sequential


class _Predictor(BaseEstimator):
    """A model as a scorer expects one. It already has the outputs for the rows that it will be asked about."""

    def __init__(self, model: Sequential, X: Any, outputs: np.ndarray) -> None:
        self.model, self.X, self.outputs = model, X, outputs

    def _outputs(self, X: Any) -> np.ndarray:
        return self.outputs if X is self.X else self.model.predict(X)


class _Regressor(RegressorMixin, _Predictor):
    def predict(self, X: Any) -> np.ndarray:
        return _flat(self._outputs(X))


class _Classifier(ClassifierMixin, _Predictor):
    @property
    def classes_(self) -> np.ndarray:
        # Two labels must not pass for two classes, and a scorer tells them apart by this.
        two_labels = self.outputs.shape[1] == 2 and _is_multilabel(self.outputs, self.model)
        return np.eye(2, dtype=int) if two_labels else np.arange(max(2, self.outputs.shape[1]))

    def predict(self, X: Any) -> np.ndarray:
        return _classes(self._outputs(X), self.model)

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs


class Scorer:
    def __init__(self, scoring: str | Callable[..., float] | None, X: Any) -> None:
        if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
            raise TypeError(f"scoring must be one scorer or its name, not {scoring!r}")
        self._scorer, self._X = scoring and get_scorer(scoring), X.tocsr() if hasattr(X, "tocsr") else X
        self._name = scoring if isinstance(scoring, str) else "score"

    def name(self, model: Sequential, loss: Any) -> str:
        return self._name if self._scorer else "accuracy" if classifies(str(loss), model._last_activation()) else "r2"

    def __call__(
        self, model: Sequential, loss: Any, rows: np.ndarray, outputs: np.ndarray, targets: np.ndarray
    ) -> float:
        is_classifier = classifies(str(loss), model._last_activation())
        if self._scorer and targets.ndim == 2 and ((targets != 0) & (targets != 1)).any():
            is_classifier = False  # a scorer gets probabilities as they are, never rounded to classes
        y = _classes(targets, model) if is_classifier else targets
        if self._scorer:
            X = _safe_indexing(self._X, rows)
            return float(self._scorer((_Classifier if is_classifier else _Regressor)(model, X, outputs), X, _flat(y)))
        if is_classifier:
            return float(np.mean(_classes(outputs, model) == y))
        with np.errstate(over="ignore"):
            return r2(np.mean(np.subtract(outputs, y, dtype=np.float64) ** 2, axis=0), summarize(y).variance)


def _is_multilabel(table: np.ndarray, model: Sequential) -> bool:
    return table.ndim == 2 and table.shape[1] > 1 and model._last_activation() != "softmax"


def _classes(table: np.ndarray, model: Sequential) -> np.ndarray:
    """A class for each row; or, where a row can have several, its row of 0 and 1."""
    return (table >= 0.5).astype(np.int32) if _is_multilabel(table, model) else class_labels(table)


def _flat(table: np.ndarray) -> np.ndarray:
    return table[:, 0] if table.shape[1:] == (1,) else table
