"""The "adam" and "sgd" solvers: scikit-learn's order of rows and its validation, around our epochs."""

import math
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._backends.work import serve
from ..descent import Course, Descent, DivergenceError, Settings
from ..fitting import run_epochs
from ..history import Epoch
from ..optimizers import SGD, Adam
from . import records
from .perceptron import Perceptron
from .problem import Problem, diverged

AUTO_BATCH = 200


class StochasticFit:
    """Trains `perceptron`, and keeps the estimator's curves and counts up to date after each epoch."""

    def __init__(self, estimator: Any, perceptron: Perceptron, problem: Problem, stream: np.random.RandomState) -> None:
        self._estimator, self._perceptron, self._problem, self._stream = estimator, perceptron, problem, stream
        self._standing: records.Standing = estimator._standing
        data = problem.data
        self._order = np.arange(data.rows) if data.subset is None else data.subset.copy()
        self._best = perceptron.network.parameters.copy() if estimator.early_stopping else None
        self._validation = problem.held_out and perceptron.network.backend(estimator.device).open(problem.held_out)

        e = estimator
        optimizer = (
            SGD(0, e.momentum, e.nesterovs_momentum) if e.solver == "sgd" else Adam(0, e.beta_1, e.beta_2, e.epsilon)
        )
        rule = optimizer.rule()._replace(ridge=problem.ridge)
        self.settings = Settings(problem.objective, rule, 0.0, self._batch_rows(), False)

    def run(self, *, incremental: bool) -> None:
        estimator, perceptron = self._estimator, self._perceptron
        if not incremental or perceptron.descent is None:
            perceptron.descent, self._standing.rate_divisor = Descent(perceptron.network, perceptron.seed), 1.0
        records.begin(estimator, afresh=self._standing.converged and not incremental, validates=bool(self._validation))
        course = Course(perceptron.descent, estimator.device, self._problem.data)
        try:
            epochs = 1 if incremental else estimator.max_iter
            serve(run_epochs(course, self._next_settings, epochs=epochs, judge=self._judge), estimator.threads)
        except DivergenceError as error:
            if not estimator.early_stopping:
                raise diverged(error.finding) from None
            estimator.validation_scores_.append(math.nan)
            _warn(f"{error.finding}. The best weights so far are kept.")
        else:
            if not (incremental or self._standing.converged):
                _warn(
                    f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached "
                    "and the optimization hasn't converged yet."
                )
        finally:
            if self._best is not None:
                perceptron.network.parameters[...] = self._best

    def _batch_rows(self) -> int:
        size, rows = self._estimator.batch_size, self._problem.data.rows
        if size != "auto" and size > rows:
            warnings.warn(
                f"Got `batch_size` {size}, larger than the {rows} rows. It is going to be clipped", stacklevel=5
            )
        return min(AUTO_BATCH if size == "auto" else size, rows)

    def _next_settings(self) -> Settings:
        if self._estimator.shuffle:
            self._stream.shuffle(self._order)
        return self.settings._replace(
            rate=records.rate(self._estimator), shuffle=self._order if self._estimator.shuffle else False
        )

    def _judge(self, epoch: Epoch) -> None:
        if records.judge(
            self._estimator, epoch.number, epoch.loss + self._problem.constant, len(self._order), self._validate
        ):
            epoch.stop()

    def _validate(self) -> float:
        """Records the held-out rows' loss and score. Returns the gain on the best so far."""
        estimator, standing, problem = self._estimator, self._standing, self._problem
        if not (self._validation and problem.held_out):
            return 0.0
        network = self._perceptron.network
        depth = len(network.layout.stages) if estimator.early_stopping else None
        outputs, loss = self._validation.infer(depth, problem.objective, estimator.threads)
        estimator.validation_loss_curve_.append(loss := loss + problem.held_out_constant)
        if self._best is None:
            return 0.0

        score = estimator._score(outputs, problem.held_out) if math.isfinite(loss) else math.nan
        estimator.validation_scores_.append(score)
        if estimator.verbose:
            print(f"Validation score: {score:f}")
        gain = (
            score - estimator.best_validation_score_
            if estimator.stop_on == "score"
            else standing.best_validation_loss - loss
        )
        if gain > 0:
            estimator.best_validation_score_, standing.best_validation_loss = score, loss
            self._best[...] = network.backend(estimator.device).current()
        return gain


def _warn(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, stacklevel=5)
