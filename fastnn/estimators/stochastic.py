"""The "adam" and "sgd" solvers: a training run with scikit-learn's order of rows, its records and its stopping rule."""

import dataclasses
import math
import operator
import sys
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastnn_kernels.formulas.stopping import Stopping, Verdict, Watch, observe
from fastnn_kernels.memory import structure

from .. import metrics
from .._data.tables import from_list
from .._scoring import Scorer
from .._training.optimizer_state import OptimizerState
from .._training.options import Options, Settings
from .._training.run import MOST_NUMBERS, TrainingRun, train
from ..losses import Task
from ..optimizers import SGD, Adam
from .fitted import Perceptron, Problem, SolverState, diverged

AUTO_BATCH = 200
ADAPTIVE_DIVISOR = 5
LEAST_ADAPTIVE_RATE = 1e-6


def fit_stochastic(
    estimator: Any, perceptron: Perceptron, solver: SolverState, problem: Problem, stream: Any, *, incremental: bool
) -> Settings:
    if not incremental or perceptron.state is None:
        perceptron.state, solver.rate_divisor = OptimizerState.begun(perceptron.network, perceptron.seed), 1.0
    _begin_records(estimator, solver, afresh=solver.converged and not incremental, validates=bool(problem.held_out))
    run = SolverRun(estimator, perceptron.state, solver, problem, stream, incremental)
    train([run], estimator.threads)
    if run.divergence and not estimator.early_stopping:
        raise diverged(run.divergence)
    if run.divergence:
        estimator.validation_scores_.append(math.nan)
        vars(estimator).setdefault("loss_", math.nan)
        _warn(f"{run.divergence}. The best weights so far are kept.")
    elif not (incremental or solver.converged):
        reached = f"Maximum iterations ({estimator.max_iter}) reached and the optimization hasn't converged yet."
        _warn(f"Stochastic Optimizer: {reached}")
    return run.settings


class SolverRun(TrainingRun):
    def __init__(
        self,
        estimator: Any,
        state: OptimizerState,
        solver: SolverState,
        problem: Problem,
        stream: Any,
        incremental: bool,
    ) -> None:
        self._estimator, self._solver, self._problem, self._stream = estimator, solver, problem, stream
        e, rows = estimator, problem.data.rows
        if e.batch_size != "auto" and e.batch_size > rows:
            clipped = f"Got `batch_size` {e.batch_size}, larger than the {rows} rows. It is going to be clipped"
            warnings.warn(clipped, stacklevel=5)
        optimizer = (
            SGD(0, e.momentum, e.nesterovs_momentum) if e.solver == "sgd" else Adam(0, e.beta_1, e.beta_2, e.epsilon)
        )
        rule, batch_size = (
            optimizer.rule()._replace(ridge=problem.ridge),
            AUTO_BATCH if e.batch_size == "auto" else e.batch_size,
        )
        self.settings, self._positions = Settings(problem.objective, rule, 0.0, batch_size, True), np.arange(rows)
        settings = self.settings  # the run must not refer to itself, or its memory would wait for the collector
        super().__init__(
            state,
            problem.data,
            problem.held_out,
            lambda: settings._replace(rate=_rate(estimator, solver)),
            Options(epochs=1 if incremental else e.max_iter),
            e.device,
            incremental=incremental,
            each_epoch=bool(e.verbose or e.early_stopping or _schedule(e) == "invscaling"),
        )
        _set_rule(self.stopping, estimator, solver, problem.constant)
        if e.early_stopping and e.stop_on != "loss":
            self.stopping.watch, self.stopping.best = Watch.SCORE, -e.best_validation_score_
        elif e.early_stopping:
            self.stopping.watch, self.stopping.best = (
                Watch.MEASURED_LOSS,
                solver.best_validation_loss - problem.held_out_constant,
            )

    def orders(self, shuffle: bool | str, epochs: int) -> tuple[bool | np.ndarray, int]:
        """The stream moves on as scikit-learn's would, even where one batch makes the order of no account."""
        if not self._estimator.shuffle:
            return False, epochs
        orders = np.empty(
            (min(epochs, self.certain_epochs, 1 + MOST_NUMBERS // self.data.rows), self.data.rows), np.int64
        )
        for order in orders:
            self._stream.shuffle(self._positions)
            order[...] = self._positions
        return orders if shuffle else False, len(orders)

    def record(self) -> int:
        if count := super().record():
            estimator, problem = self._estimator, self._problem
            _record(estimator, [loss + problem.constant for loss in self.history["loss"][-count:]], self.data.rows)
            if problem.held_out:
                estimator.validation_loss_curve_ += [
                    x + problem.held_out_constant for x in self.history["val_loss"][-count:]
                ]
            if estimator.early_stopping:
                self._score()
            _react(self.stopping, estimator, self._solver)
        return count

    def _score(self) -> None:
        estimator, stopping, loss, score = (
            self._estimator,
            self.stopping,
            self._estimator.validation_loss_curve_[-1],
            math.nan,
        )
        if math.isfinite(loss) and (held_out := self._problem.held_out):
            output, counts = self.state.network.architecture.inference.output, held_out.weighted()
            outputs, _ = self.loop.backend.open(counts, self.loop.training).infer(output, None, estimator.threads)
            (targets, weights), task = counts.chosen(), self._problem.task
            if estimator.stop_on in ("score", "loss"):
                score = metrics.score(outputs, targets, weights, task, whole_rows=True)
            else:
                labels = None if task == Task.BINARY and outputs.shape[1] > 1 else getattr(estimator, "classes_", None)
                scorer = Scorer(estimator.stop_on, None, labels)
                if math.isnan(score := scorer(lambda: estimator, task, counts.row_numbers, outputs, targets)):
                    raise ValueError(f"stop_on={estimator.stop_on!r} is NaN on the validation rows")
        estimator.validation_scores_.append(score)
        if estimator.verbose:
            print(f"Validation score: {score:f}")
        if stopping.watch == Watch.SCORE:
            observe(stopping, -score)
        if stopping.best_epoch == stopping.epochs:
            estimator.best_validation_score_, self._solver.best_validation_loss = score, loss


class Increments:
    """`partial_fit` on a few plain rows, for as long as nothing changes after a call that took the long way."""

    def __init__(self, estimator: Any, perceptron: Perceptron, solver: SolverState, stepper: Any) -> None:
        classes = getattr(estimator, "classes_", None)
        self._positions = None if classes is None else {label: index for index, label in enumerate(classes.tolist())}
        names = [field.name for field in dataclasses.fields(estimator)]
        self._read = operator.attrgetter(*names, *["classes_"] * (classes is not None))
        self._made_for, self._stopping = self._read(estimator), structure(Stopping)()
        self._perceptron, self._solver, self._stepper = perceptron, solver, stepper
        _set_rule(self._stopping, estimator, solver, 0.0)
        self._most_rows = AUTO_BATCH if estimator.batch_size == "auto" else estimator.batch_size
        self._least_rows = 1 if estimator.batch_size == "auto" else estimator.batch_size  # fewer need a warning

    def learn(self, estimator: Any, X: Any, y: Any) -> bool:
        """False, with nothing changed, if the call must take the long way."""
        solver, stopping, y = self._solver, self._stopping, from_list(y) if type(y) is list else y
        if not all(map(operator.is_, self._read(estimator), self._made_for)):
            return False
        if type(y) is not np.ndarray or not y.ndim or not self._least_rows <= (rows := len(y)) <= self._most_rows:
            return False
        if y.ndim > 1 and (self._positions is not None or y.shape[1] == 1):
            return False
        if self._positions is not None:
            try:
                y = np.array([self._positions[label] for label in y.tolist()])
            except (KeyError, TypeError):
                return False
        self._stepper.rate = _rate(estimator, solver)
        if (
            not self._perceptron.owns(estimator.coefs_, estimator.intercepts_)
            or (loss := self._stepper.step(X, y)) is None
        ):
            return False
        if rows > 1 and estimator.shuffle and not isinstance(estimator.random_state, int):
            check_random_state(estimator.random_state).shuffle(np.arange(rows))  # as scikit-learn would
        self._perceptron.for_training(estimator.dropout)
        solver.seen_weight, solver.seen_rows, estimator.n_iter_ = solver.seen_weight + rows, solver.seen_rows + rows, 0
        stopping.best, stopping.verdict = estimator.best_loss_, 0
        observe(stopping, loss)
        _record(estimator, [loss], rows)
        _react(stopping, estimator, solver)
        return True


def _begin_records(estimator: Any, solver: SolverState, *, afresh: bool, validates: bool) -> None:
    """Sets the attributes that a fit adds to, whatever solver and rule an earlier one had."""
    records, estimator.n_iter_, solver.converged = vars(estimator), 0, False
    records.setdefault("loss_curve_", [])
    if records.setdefault("validation_loss_curve_", None) is None and validates:
        estimator.validation_loss_curve_ = []
    if afresh or records.get("best_validation_score_" if estimator.early_stopping else "best_loss_") is None:
        solver.stale_epochs, solver.best_validation_loss = 0, math.inf
        if estimator.early_stopping:
            estimator.best_loss_, estimator.best_validation_score_ = None, -math.inf
            estimator.validation_scores_ = records.get("validation_scores_") or []
        else:
            estimator.best_loss_, estimator.best_validation_score_, estimator.validation_scores_ = math.inf, None, None


def _set_rule(stopping: Any, estimator: Any, solver: SolverState, constant: float) -> None:
    """scikit-learn's rule on the training loss, from where the call before left it."""
    stopping.watch, stopping.stale = Watch.EPOCH_LOSS, solver.stale_epochs
    stopping.patience, stopping.tolerance = min(estimator.n_iter_no_change + 1, sys.maxsize), estimator.tol
    stopping.best = (estimator.best_loss_ or 0) - constant


def _record(estimator: Any, losses: list[float], rows: int) -> None:
    if estimator.verbose:  # and then epochs come one at a time
        print(f"Iteration {estimator.n_iter_ + 1}, loss = {losses[0]:.8f}")
    estimator.n_iter_, estimator.t_ = estimator.n_iter_ + len(losses), estimator.t_ + rows * len(losses)
    estimator.loss_curve_ += losses
    estimator.loss_, estimator.best_loss_ = (
        losses[-1],
        None if estimator.early_stopping else min(estimator.best_loss_, *losses),
    )


def _react(stopping: Any, estimator: Any, solver: SolverState) -> None:
    """Lowers the rate as the schedule says. The adaptive one answers a stall with that, and goes on."""
    schedule, stalled = _schedule(estimator), stopping.verdict == Verdict.STOPPED
    if schedule == "invscaling":
        solver.rate_divisor = (estimator.t_ + 1) ** estimator.power_t
    solver.converged = stalled and not (schedule == "adaptive" and _rate(estimator, solver) > LEAST_ADAPTIVE_RATE)
    if stalled and not solver.converged:
        solver.rate_divisor, stopping.stale, stopping.verdict = (
            solver.rate_divisor * ADAPTIVE_DIVISOR,
            0,
            Verdict.RUNNING,
        )
    solver.stale_epochs = stopping.stale
    if stalled and estimator.verbose:
        watched = f"Validation {estimator.stop_on}" if estimator.early_stopping else "Training loss"
        stall = f"did not improve more than tol={estimator.tol:f} for {estimator.n_iter_no_change} consecutive epochs."
        print(
            watched,
            stall,
            "Stopping." if solver.converged else f"Setting learning rate to {_rate(estimator, solver):f}",
        )


def _schedule(estimator: Any) -> str:
    return estimator.learning_rate if estimator.solver == "sgd" else "constant"


def _rate(estimator: Any, solver: SolverState) -> float:
    return float(estimator.learning_rate_init) / solver.rate_divisor


def _warn(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, stacklevel=5)
