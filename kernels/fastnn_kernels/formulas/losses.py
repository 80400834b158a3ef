"""Losses. Each gives one output's share of the loss, and the slope of that share."""

import numpy as np

from . import Real, activations, by_name, elementary


def mse(output: Real, target: Real) -> tuple[Real, Real]:
    error = output - target
    return error * error, 2 * error


def half_squared_error(output: Real, target: Real) -> tuple[Real, Real]:
    error = output - target
    return 0.5 * error * error, error


def quantile(output: Real, target: Real, *, q: Real) -> tuple[Real, Real]:
    error = output - target
    slope = np.where(error > 0, 1 - q, np.where(error < 0, -q, error))
    return slope * error, slope


def mae(output: Real, target: Real) -> tuple[Real, Real]:
    error = output - target
    return np.abs(error), np.where(error > 0, 1, np.where(error < 0, -1, error))


def huber(output: Real, target: Real) -> tuple[Real, Real]:
    error = output - target
    slope = elementary.clamp(error, -1, 1)
    return slope * (error - 0.5 * slope), slope


def poisson(logit: Real, target: Real) -> tuple[Real, Real]:
    rate = elementary.exp(logit)
    return rate - target * logit, rate - target


def binary_cross_entropy(logit: Real, target: Real) -> tuple[Real, Real]:
    probability, _ = activations.sigmoid(logit)
    loss = logit * np.where(logit > 0, 1 - target, -target) + elementary.log1p(
        elementary.exp_of_negative(-np.abs(logit))
    )
    return loss, probability - target


def cross_entropy(log_probability: Real, probability: Real, target: Real) -> tuple[Real, Real]:
    """The slope is by the logit. Softmax couples a row's outputs, so the kernel supplies it."""
    return np.where(target == 0, 0, -target * log_probability), probability - target


ELEMENTWISE_LOSSES = by_name(mse, half_squared_error, mae, huber, quantile, poisson, binary_cross_entropy)
