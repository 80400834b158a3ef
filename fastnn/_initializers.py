"""How a dense layer's weights start. Biases start at zero."""

from collections.abc import Callable

import numpy as np

Initializer = Callable[[np.random.Generator, int, int], np.ndarray]


def _uniform(variance: Callable[[int, int], float]) -> Initializer:
    return lambda rng, inputs, units: rng.uniform(-1, 1, (inputs, units)) * (3 * variance(inputs, units)) ** 0.5


def _normal(variance: Callable[[int, int], float]) -> Initializer:
    return lambda rng, inputs, units: rng.normal(0, variance(inputs, units) ** 0.5, (inputs, units))


def _glorot(inputs: int, units: int) -> float:
    return 2 / (inputs + units)


def _he(inputs: int, units: int) -> float:
    return 2 / inputs


INITIALIZERS: dict[str, Initializer] = {
    "glorot_uniform": _uniform(_glorot),
    "glorot_normal": _normal(_glorot),
    "he_uniform": _uniform(_he),
    "he_normal": _normal(_he),
    "random_uniform": lambda rng, inputs, units: rng.uniform(-0.05, 0.05, (inputs, units)),
}
KERAS_NAMES = {"uniform": "random_uniform"}
