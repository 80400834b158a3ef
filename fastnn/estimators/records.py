"""scikit-learn's curves, counts, schedules and stopping rule, kept in an estimator's attributes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

ADAPTIVE_DIVISOR = 5
LEAST_ADAPTIVE_RATE = 1e-6


@dataclasses.dataclass
class Standing:
    """What one call leaves for the next."""

    stale_epochs: int = 0
    converged: bool = False
    rate_divisor: float = 1.0  # by which the schedule has lowered learning_rate_init
    best_validation_loss: float = math.inf


def begin(estimator: Any, *, afresh: bool, validates: bool) -> None:
    """Sets the attributes that a fit adds to, whatever solver and rule an earlier one had."""
    standing, records = estimator._standing, vars(estimator)
    estimator.n_iter_, standing.converged = 0, False
    records.setdefault("loss_curve_", [])
    if validates and records.get("validation_loss_curve_") is None:
        estimator.validation_loss_curve_ = []
    records.setdefault("validation_loss_curve_", None)
    if afresh or records.get("best_validation_score_" if estimator.early_stopping else "best_loss_") is None:
        standing.stale_epochs, standing.best_validation_loss = 0, math.inf
        if estimator.early_stopping:
            estimator.best_loss_, estimator.best_validation_score_ = None, -math.inf
            estimator.validation_scores_ = records.get("validation_scores_") or []
        else:
            estimator.best_loss_, estimator.best_validation_score_ = math.inf, None
            estimator.validation_scores_ = None


def rate(estimator: Any) -> float:
    return float(estimator.learning_rate_init) / estimator._standing.rate_divisor


def judge(estimator: Any, number: int, loss: float, rows: int, validate: Callable[[], float] | None = None) -> bool:
    """Records an epoch, and says whether to stop. `validate` gives the held-out rows' gain on their best."""
    standing = estimator._standing
    estimator.n_iter_, estimator.loss_ = number, loss
    estimator.t_ += rows
    estimator.loss_curve_.append(loss)
    if estimator.verbose:
        print(f"Iteration {number}, loss = {loss:.8f}")

    gain = validate() if validate else 0.0
    if not estimator.early_stopping and (gain := estimator.best_loss_ - loss) > 0:
        estimator.best_loss_ = loss
    standing.stale_epochs = 0 if gain >= estimator.tol else standing.stale_epochs + 1

    schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
    if schedule == "invscaling":
        standing.rate_divisor = (estimator.t_ + 1) ** estimator.power_t
    stalled = standing.stale_epochs > estimator.n_iter_no_change
    standing.converged = stalled and not (schedule == "adaptive" and rate(estimator) > LEAST_ADAPTIVE_RATE)
    if stalled and not standing.converged:
        standing.rate_divisor, standing.stale_epochs = standing.rate_divisor * ADAPTIVE_DIVISOR, 0
    if stalled and estimator.verbose:
        watched = f"Validation {estimator.stop_on}" if estimator.early_stopping else "Training loss"
        stall = f"did not improve more than tol={estimator.tol:f} for {estimator.n_iter_no_change} consecutive epochs."
        print(watched, stall, "Stopping." if standing.converged else f"Setting learning rate to {rate(estimator):f}")
    return standing.converged
