"""A score from outputs: accuracy or R², or any of scikit-learn's scorers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn import metrics as scores
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing  # documented and public, despite its name

from . import metrics
from ._data.frames import as_table
from .losses import Task

# These are told the model's classes, since a fold may lack one. With each, whether higher is better.
BY_CLASSES = {
    "neg_log_loss": (scores.log_loss, False),
    "neg_brier_score": (scores.brier_score_loss, False),
    "top_k_accuracy": (scores.top_k_accuracy_score, True),
}


class _Scored(BaseEstimator):
    """A model as a scorer expects one. It already has the outputs for the rows that it will be asked about."""

    def __init__(self, model: Any, task: Task, X: Any, outputs: np.ndarray, labels: Any = None) -> None:
        self.model, self.task, self.X, self.outputs, self.labels = model, task, X, outputs, labels

    def _outputs(self, X: Any) -> np.ndarray:
        return self.outputs if X is self.X else self.model.predict(X)


class _Regressor(RegressorMixin, _Scored):
    def predict(self, X: Any) -> np.ndarray:
        return _flat(self._outputs(X))


class _Classifier(ClassifierMixin, _Scored):
    @property
    def classes_(self) -> np.ndarray:
        if self.labels is not None:
            return self.labels
        # Two labels must not pass for two classes, and a scorer tells them apart by this.
        two_labels = self.outputs.shape[1] == 2 and self.task == Task.BINARY
        return np.eye(2, dtype=int) if two_labels else np.arange(max(2, self.outputs.shape[1]))

    def predict(self, X: Any) -> np.ndarray:
        return self.named(self._outputs(X))

    def named(self, table: np.ndarray) -> np.ndarray:
        classes = metrics.classes(table, self.task)
        return classes if self.labels is None else self.labels[classes]

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs


def named(scoring: Any) -> dict[str, Any]:
    """From one scorer, a list or a dict. One that has no name of its own is "score", then "score_2" and so on."""
    if isinstance(scoring, Mapping):
        return {str(name): scorer for name, scorer in scoring.items()}
    scorers: dict[str, Any] = {}
    for scorer in scoring if isinstance(scoring, list | tuple) else [scoring]:
        stem = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", "score").replace("<lambda>", "score")
        names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, len(scorers) + 2))
        scorers[next(name for name in names if name not in scorers)] = scorer
    return scorers


class Scorer:
    """Without `X`, or by name, it is handed the outputs in its place, which the model knows as those rows."""

    def __init__(self, scoring: str | Callable[..., float] | None, X: Any, labels: np.ndarray | None = None) -> None:
        if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
            raise TypeError(f"a scorer is one of scikit-learn's or its name, not {scoring!r}")
        self._scorer = scoring and scores.check_scoring(scoring=scores.get_scorer(scoring))
        self._labels = labels
        self._name = scoring if isinstance(scoring, str) else None
        self._X = None if X is None or not callable(scoring) else X.tocsr() if hasattr(X, "tocsr") else as_table(X)

    def __call__(
        self, model: Callable[[], Any], task: Task, rows: np.ndarray, outputs: np.ndarray, targets: np.ndarray
    ) -> float:
        plain = targets.ndim == 1 or (task == Task.REGRESSION and targets.shape == outputs.shape and len(targets) > 1)
        if not self._scorer or (plain and self._name == metrics.default_name(task)):
            return metrics.score(outputs, targets, None, task)
        X, scorer = outputs if self._X is None else _rows_of(self._X, rows), self._scorer
        # A scorer gets probabilities as they are, never rounded to classes.
        if task == Task.REGRESSION or (targets.ndim == 2 and ((targets != 0) & (targets != 1)).any()):
            return float(scorer(_Regressor(model(), task, X, outputs), X, _flat(targets)))
        classifier = _Classifier(model(), task, X, outputs, self._labels)
        y = classifier.named(targets)
        if self._name in BY_CLASSES and y.ndim == 1:
            metric, rises = BY_CLASSES[self._name]
            scorer = scores.make_scorer(
                metric, response_method="predict_proba", greater_is_better=rises, labels=classifier.classes_
            )
        return float(scorer(classifier, X, y))


def _rows_of(X: Any, rows: np.ndarray) -> Any:
    return (
        {name: _rows_of(column, rows) for name, column in X.items()}
        if type(X) is dict
        else _safe_indexing(as_table(X), rows)
    )


def _flat(table: np.ndarray) -> np.ndarray:
    return table[:, 0] if table.shape[1:] == (1,) else table
