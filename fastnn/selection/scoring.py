"""A fold's score from its outputs: accuracy or R², or any of scikit-learn's scorers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import metrics as scores
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing  # documented and public, despite its name

from .. import metrics
from .._data.frames import as_table
from ..losses import Task
from ..model import Sequential

# These are told the model's classes, since a fold may lack one. With each, whether higher is better.
BY_CLASSES = {
    "neg_log_loss": (scores.log_loss, False),
    "neg_brier_score": (scores.brier_score_loss, False),
    "top_k_accuracy": (scores.top_k_accuracy_score, True),
}


class _Scored(BaseEstimator):
    """A model as a scorer expects one. It already has the outputs for the rows that it will be asked about."""

    def __init__(self, model: Sequential, task: Task, X: Any, outputs: np.ndarray) -> None:
        self.model, self.task, self.X, self.outputs = model, task, X, outputs

    def _outputs(self, X: Any) -> np.ndarray:
        return self.outputs if X is self.X else self.model.predict(X)


class _Regressor(RegressorMixin, _Scored):
    def predict(self, X: Any) -> np.ndarray:
        return _flat(self._outputs(X))


class _Classifier(ClassifierMixin, _Scored):
    @property
    def classes_(self) -> np.ndarray:
        # Two labels must not pass for two classes, and a scorer tells them apart by this.
        two_labels = self.outputs.shape[1] == 2 and self.task == Task.BINARY
        return np.eye(2, dtype=int) if two_labels else np.arange(max(2, self.outputs.shape[1]))

    def predict(self, X: Any) -> np.ndarray:
        return metrics.classes(self._outputs(X), self.task)

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs


class Scorer:
    def __init__(self, scoring: str | Callable[..., float] | None, X: Any) -> None:
        if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
            raise TypeError(f"scoring must be one scorer or its name, not {scoring!r}")
        self._scorer = scoring and scores.get_scorer(scoring)
        self._X, self._name = (
            X.tocsr() if hasattr(X, "tocsr") else as_table(X),
            scoring if isinstance(scoring, str) else "score",
        )

    def name(self, task: Task) -> str:
        return self._name if self._scorer else metrics.default_name(task)

    def __call__(
        self, model: Callable[[], Sequential], task: Task, rows: np.ndarray, outputs: np.ndarray, targets: np.ndarray
    ) -> float:
        if not self._scorer:
            return metrics.score(outputs, targets, None, task)
        X, scorer = _safe_indexing(self._X, rows), self._scorer
        # A scorer gets probabilities as they are, never rounded to classes.
        if task == Task.REGRESSION or (targets.ndim == 2 and ((targets != 0) & (targets != 1)).any()):
            return float(scorer(_Regressor(model(), task, X, outputs), X, _flat(targets)))
        classifier, y = _Classifier(model(), task, X, outputs), metrics.classes(targets, task)
        if self._name in BY_CLASSES and y.ndim == 1:
            metric, rises = BY_CLASSES[self._name]
            scorer = scores.make_scorer(
                metric, response_method="predict_proba", greater_is_better=rises, labels=classifier.classes_
            )
        return float(scorer(classifier, X, y))


def _flat(table: np.ndarray) -> np.ndarray:
    return table[:, 0] if table.shape[1:] == (1,) else table
