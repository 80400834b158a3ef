"""Optimizers. Each takes a weight's gradient and moments, and gives its change and new moments.

An average's `blend` is 1 − β, subtracted in float64: float32 holds 0.001 far better than 0.999.
"""

import numpy as np

from . import Formula, Real, by_name, elementary, operand_names


def sgd(rate: Real, gradient: Real) -> tuple[Real, ...]:
    return (-rate * gradient,)


def momentum(rate: Real, gradient: Real, velocity: Real, *, retention: Real) -> tuple[Real, ...]:
    velocity = retention * velocity - rate * gradient
    return velocity, velocity


def nesterov(rate: Real, gradient: Real, velocity: Real, *, retention: Real) -> tuple[Real, ...]:
    _, velocity = momentum(rate, gradient, velocity, retention=retention)
    return retention * velocity - rate * gradient, velocity


def rmsprop(rate: Real, gradient: Real, square: Real, *, blend: Real, epsilon: Real) -> tuple[Real, ...]:
    square = square + blend * (gradient * gradient - square)
    return -rate * gradient / np.sqrt(square + epsilon), square


def adam(
    rate: Real, gradient: Real, mean: Real, square: Real, *, mean_blend: Real, square_blend: Real, epsilon: Real
) -> tuple[Real, ...]:
    """`rate` includes `debiasing`."""
    mean = mean + mean_blend * (gradient - mean)
    square = square + square_blend * (gradient * gradient - square)
    return -rate * mean / (np.sqrt(square) + epsilon), mean, square


def keep(rate: Real, gradient: Real, kept: Real) -> tuple[Real, ...]:
    """Changes nothing and keeps the gradient, for an optimizer that works outside the engine."""
    return np.zeros_like(gradient), gradient


def debiasing(step: Real, log_beta1: Real, log_beta2: Real) -> Real:
    """√(1 − β₂ᵗ) / (1 − β₁ᵗ), where t counts steps from 1. With both β zero, it is 1."""
    return np.sqrt(-elementary.expm1(step * log_beta2)) / -elementary.expm1(step * log_beta1)


def penalty(weight: Real, l1: Real, l2: Real) -> tuple[Real, Real]:
    """l1·|w| + l2·w², and its slope."""
    pull = np.where(weight == 0, 0, np.copysign(l1, weight)) + l2 * weight
    return pull * weight, pull + l2 * weight


def moment_count(rule: Formula) -> int:
    return len(operand_names(rule)) - 2


RULES = by_name(sgd, momentum, nesterov, rmsprop, adam, keep)
