"""Activations, losses and update rules."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, ndtr, softmax

from fastnn_kernels.graph.steps import Rule

Array = np.ndarray

# Each gives (value, derivative) from z, uniform noise u (None at inference) and its settings.
ACTIVATIONS: dict[str, Callable[..., tuple[Array, Any]]] = {
    "identity": lambda z, u: (z, 1),
    "threshold": lambda z, u: (np.heaviside(z, 1), 1),
    "sigmoid": lambda z, u: (expit(z), expit(z) * expit(-z)),
    "tanh": lambda z, u: (np.tanh(z), np.cosh(z) ** -2),
    "relu": lambda z, u: (np.maximum(z, 0), z > 0),
    "leaky_relu": lambda z, u, slope: (np.where(z > 0, z, slope * z), np.where(z > 0, 1, slope)),
    "randomized_relu": lambda z, u, low, high: ACTIVATIONS["leaky_relu"](
        z, u, low + (high - low) * (0.5 if u is None else u)
    ),
    "gelu": lambda z, u: (z * ndtr(z), ndtr(z) + z * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)),
    "exp": lambda z, u: (np.exp(z), np.exp(z)),
    "dropout": lambda z, u, rate: (z, 1) if u is None else (z * (u >= rate) / (1 - rate), (u >= rate) / (1 - rate)),
}

# Each gives (loss, derivative) for every output. The last three take logits.
LOSSES: dict[str, Callable[..., tuple[Array, Array]]] = {
    "mse": lambda a, y: ((a - y) ** 2, 2 * (a - y)),
    "half_squared_error": lambda a, y: ((a - y) ** 2 / 2, a - y),
    "mae": lambda a, y: (abs(a - y), np.sign(a - y)),
    "huber": lambda a, y: (np.where(abs(a - y) <= 1, (a - y) ** 2 / 2, abs(a - y) - 0.5), np.clip(a - y, -1, 1)),
    "quantile": lambda a, y, q: (np.maximum(q * (y - a), (q - 1) * (y - a)), (a > y) * (1 - q) - (a < y) * q),
    "poisson": lambda z, y: (np.exp(z) - y * z, np.exp(z) - y),
    "binary_cross_entropy": lambda z, y: (y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z), expit(z) - y),
    "cross_entropy": lambda z, y: (-y * log_softmax(z, axis=1), softmax(z, axis=1) - y),
}


def descent(rule: Rule, rate: float, step: int, gradient: Array, moments: list[Array]) -> Array:
    """What the `step`th update, counting from 1, subtracts from the weights. Changes `moments`."""
    match rule.formula, rule.settings, moments:
        case "sgd", (), []:
            return rate * gradient
        case "momentum" | "nesterov", (momentum,), [velocity]:
            velocity[...] = momentum * velocity - rate * gradient
            return -velocity if rule.formula == "momentum" else rate * gradient - momentum * velocity
        case "rmsprop", (blend, epsilon), [square]:
            square[...] = (1 - blend) * square + blend * gradient**2
            return rate * gradient / np.sqrt(square + epsilon)
        case "adam", (_, _, epsilon), [mean, square]:
            beta1, beta2 = rule.betas
            mean[...] = beta1 * mean + (1 - beta1) * gradient
            square[...] = beta2 * square + (1 - beta2) * gradient**2
            return rate * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * mean / (np.sqrt(square) + epsilon)
        case "keep", (), [kept]:
            kept[...] = gradient
            return 0 * gradient
    raise NotImplementedError(rule)
