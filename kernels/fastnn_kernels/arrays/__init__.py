"""The engine's kernels on plain arrays, one operation at a time, from Python or from `@njit` code."""

from . import jitted as jitted  # which tells Numba of them
from .calls import activation, loss_and_gradient, matmul, sgd_update

__all__ = ["activation", "loss_and_gradient", "matmul", "sgd_update"]
