"""`partial_fit` on a few plain rows, when nothing has changed since the call before."""

import dataclasses
import operator
from typing import Any

import numpy as np

from .._backends.shortcuts import from_list
from ..descent import Settings
from ..online import Learner
from . import records
from .stochastic import AUTO_BATCH


class Increments:
    """Made by a `partial_fit` that took the long way, for the calls after it."""

    def __init__(self, estimator: Any, settings: Settings, labels: bool) -> None:
        classes = getattr(estimator, "classes_", None)
        self._positions = None if classes is None else {label: index for index, label in enumerate(classes.tolist())}
        names = [field.name for field in dataclasses.fields(estimator)]
        self._read = operator.attrgetter(*names, "_perceptron", *["classes_"] * (classes is not None))
        self._made_for = self._read(estimator)
        self._learner = Learner(estimator._perceptron.descent, settings, labels)
        self._most_rows = AUTO_BATCH if estimator.batch_size == "auto" else estimator.batch_size
        self._least_rows = 1 if estimator.batch_size == "auto" else estimator.batch_size  # fewer need a warning

    @staticmethod
    def suit(estimator: Any) -> bool:
        weight, rows = estimator._seen
        unweighted = weight == rows and getattr(estimator, "class_weight", None) is None
        multilabel = estimator.out_activation_ == "logistic" and estimator.n_outputs_ > 1
        special = multilabel or estimator.loss == "poisson" or hasattr(estimator, "feature_names_in_")
        return unweighted and not special and estimator.device == "cpu"

    def learn(self, estimator: Any, X: Any, y: Any) -> bool:
        """False, with nothing changed, if the call must take the long way."""
        if not all(map(operator.is_, self._read(estimator), self._made_for)):
            return False
        y = from_list(y) if type(y) is list else y
        if type(y) is not np.ndarray or not y.ndim or not self._least_rows <= (rows := len(y)) <= self._most_rows:
            return False
        if y.ndim > 1 and (self._positions is not None or y.shape[1] == 1):
            return False
        if self._positions is not None:
            try:
                y = np.array([self._positions[label] for label in y.tolist()])
            except (KeyError, TypeError):
                return False
        self._learner.rate = records.rate(estimator)
        if not estimator._perceptron.owns(estimator.coefs_, estimator.intercepts_):
            return False
        if (loss := self._learner.step(X, y)) is None:
            return False
        if rows > 1 and estimator.shuffle and not isinstance(estimator.random_state, int):
            estimator._random_stream().shuffle(np.arange(rows))  # a shared stream moves on as scikit-learn's would
        estimator._perceptron.for_training(estimator.dropout).descent.epochs += 1
        estimator._seen = (estimator._seen[0] + rows, estimator._seen[1] + rows)
        records.judge(estimator, 1, loss, rows)
        return True
