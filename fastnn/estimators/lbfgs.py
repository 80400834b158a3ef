"""The "lbfgs" solver: SciPy's L-BFGS-B on our loss and gradient."""

import math
import warnings
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.graph import steps

from .._backends.protocol import Plan
from .._training.optimizer_state import OptimizerState
from .fitted import Perceptron, Problem, diverged


def fit_lbfgs(estimator: Any, perceptron: Perceptron, problem: Problem) -> None:
    """Its gradient is that of an ordinary full-batch step, whose rule keeps the gradient and changes nothing."""
    network, threads = perceptron.network, estimator.threads or teams.available_threads()
    backend, state = network.backend(estimator.device), OptimizerState(network)
    session, layout = backend.open(problem.data), network.architecture.layout
    state.use("keep")
    # The loss must be the one whose slope is given, so several targets are summed.
    objective, rule = problem.objective._replace(reported=1.0), steps.Rule("keep", ridge=problem.ridge)
    plan = Plan(1, objective, rule, 1, problem.data.rows, np.zeros(1), False)
    learned = layout.places(parameter.name for parameter in steps.learned(network.architecture.training))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(over="ignore"):
            network.parameters[learned] = point
        try:
            loss, _ = session.train(plan, state, threads, lambda fraction: None)
        finally:
            backend.release()
        return loss + problem.constant, state.moments[0].take(learned).astype(np.float64)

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
        if network.architecture.calibration:
            backend.open(problem.data.weighted()).calibrate(threads)
            backend.release()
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
