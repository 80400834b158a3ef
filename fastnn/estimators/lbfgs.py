"""The "lbfgs" solver: SciPy's L-BFGS-B on our loss and gradient."""

import math
import warnings
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.plan.layout import NormRow
from fastnn_kernels.plan.stages import Rule

from ..descent import Course, Descent, Settings
from .perceptron import Perceptron
from .problem import Problem, diverged


def fit_lbfgs(estimator: Any, perceptron: Perceptron, problem: Problem) -> None:
    network, threads = perceptron.network, estimator.threads or teams.available_threads()
    course = Course(Descent(network, perceptron.seed), estimator.device, problem.data)
    # The loss must be the one whose slope is given, so several targets are summed.
    objective = problem.objective._replace(reported=1.0)
    plan = course.plan(Settings(objective, Rule("keep", ridge=problem.ridge), 0.0, None, False))
    # Where each weight, bias, gain and shift lies among the padded parameters.
    places = network.arrays(np.arange(network.layout.size))
    learned = np.concatenate([array.ravel() for arrays in places for array in arrays[:2]])

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(over="ignore"):
            network.parameters[learned] = point
        for arrays in perceptron.norms:
            arrays[NormRow.MASS][...] = 0  # so that the statistics are this point's alone
        try:
            loss, _ = course.training.train(plan, threads, lambda fraction: None)
        finally:
            course.backend.release()
        return loss + problem.constant, plan.moments[0].take(learned).astype(np.float64)

    before, options = (
        network.parameters.copy(),
        {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol},
    )
    try:
        # Between its calls to BLAS, SciPy's idle threads would spin on the cores that ours need.
        with teams.blas_on_one_thread():
            start = before[learned].astype(np.float64)
            result = scipy.optimize.minimize(loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options)
        loss, gradient = loss_and_gradient(result.x)
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            raise diverged(f"training diverged: the loss reached {loss:.3g}")
    except BaseException:
        network.parameters[...] = before
        raise
    estimator.n_iter_, estimator.loss_ = min(result.nit, estimator.max_iter), loss
    if not result.success:
        warnings.warn(
            f"lbfgs failed to converge after {result.nit} iteration(s) (status={result.status}): {result.message}. "
            "Raise max_iter, or scale the data.",
            ConvergenceWarning,
            stacklevel=4,
        )
