"""The built-in activations that are defined as a user's would be. Each is compiled when it is first used."""

import functools
from typing import Any

import numpy as np

from .expression import Expression
from .tracing import traced


def softplus(z: Any) -> Any:
    return np.logaddexp(z, 0)


def silu(z: Any) -> Any:
    return z * (1 / (1 + np.exp(np.minimum(-z, 80))))  # the bound keeps an infinity out of the slope


def elu(z: Any, alpha: float = 1.0) -> Any:
    return np.where(z > 0, z, alpha * np.expm1(z))


def selu(z: Any) -> Any:
    return 1.0507009873554805 * elu(z, 1.6732632423543772)


def mish(z: Any) -> Any:
    # tanh(softplus(z)), with one exponential
    power = np.exp(np.minimum(z, 20))
    ratio = power * (power + 2)
    return z * (ratio / (ratio + 2))


BUILT_IN: dict[str, Any] = {function.__name__: function for function in (silu, softplus, elu, selu, mish, np.sin)}


@functools.cache
def built_in(name: str) -> Expression:
    return traced(BUILT_IN[name], is_loss=False)
