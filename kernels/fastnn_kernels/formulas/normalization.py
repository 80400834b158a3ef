"""Normalisation of a column over the batch, or of a row."""

import numpy as np

from . import Real


def inverse_deviation(variance: Real, epsilon: Real) -> Real:
    return 1 / np.sqrt(variance + epsilon)


def standardized(x: Real, mean: Real, inverse: Real) -> Real:
    return (x - mean) * inverse


def merged(mean: Real, variance: Real, more_mean: Real, more_variance: Real, share: Real) -> tuple[Real, Real]:
    """The mean and variance of two sets of rows, of which the second makes up `share`."""
    gap = more_mean - mean
    return mean + share * gap, (1 - share) * (variance + share * gap * gap) + share * more_variance


def input_slope(slope: Real, standard: Real, mean_slope: Real, mean_product: Real, gain: Real) -> Real:
    """The loss's slope by the input, from the means of `slope` and of `slope * standard`."""
    return gain * (slope - mean_slope - standard * mean_product)


def tracked(running: Real, observed: Real, mass: Real, blend: Real) -> tuple[Real, Real]:
    """A debiased moving average, and its mass: the total weight of the batches in it."""
    mass = mass + blend * (1 - mass)
    # With a blend of 1, not even the rounding of the old values remains.
    return np.where(blend == 1, observed, running + blend / mass * (observed - running)), np.where(blend == 1, 1, mass)
