"""Elementwise layers. Each gives its value and its slope at `z`, and lets NaN through.

Those with a `noise` operand get a number drawn uniformly from [0, 1).
"""

import numpy as np

from . import Real, by_name, elementary


def identity(z: Real) -> tuple[Real, Real]:
    return z, np.ones_like(z)


def threshold(z: Real) -> tuple[Real, Real]:
    # The true slope is zero. Passing the gradient straight through gives the perceptron rule.
    return np.where(z >= 0, 1, np.where(z < 0, 0, z)), np.ones_like(z)


def sigmoid(z: Real) -> tuple[Real, Real]:
    small = elementary.exp_of_negative(-np.abs(z))
    upper = 1 / (1 + small)
    lower = small * upper
    return np.where(z < 0, lower, upper), lower * upper


def tanh(z: Real) -> tuple[Real, Real]:
    value = elementary.tanh(z)
    return value, 1 - value * value


def relu(z: Real) -> tuple[Real, Real]:
    return np.where(z < 0, 0, z), np.where(z > 0, np.ones_like(z), 0)


def leaky_relu(z: Real, *, slope: Real) -> tuple[Real, Real]:
    factor = np.where(z > 0, 1, slope)
    return z * factor, factor


def randomized_relu(z: Real, noise: Real, *, low: Real, high: Real) -> tuple[Real, Real]:
    return leaky_relu(z, slope=low + (high - low) * noise)


def gelu(z: Real) -> tuple[Real, Real]:
    bounded = elementary.clamp(z, -40, 40)  # where the density is zero, and ∞ × 0 must not be NaN
    below, density = elementary.normal_distribution(bounded)
    return np.where(z < 0, bounded, z) * below, below + bounded * density


def exp(z: Real) -> tuple[Real, Real]:
    value = elementary.exp(z)
    return value, value


def dropout(z: Real, noise: Real, *, rate: Real) -> tuple[Real, Real]:
    factor = np.where(noise < rate, 0, 1 / (1 - rate))
    return z * factor, factor


ACTIVATIONS = by_name(identity, threshold, sigmoid, tanh, relu, leaky_relu, randomized_relu, gelu, exp, dropout)
