"""fastnn's kernels. They know arrays and numbers only; the names here offer them on plain arrays."""

from . import digest as digest  # first, so that it sees the files that the rest is loaded from
from .arrays import activation, loss_and_gradient, matmul, sgd_update

__all__ = ["activation", "loss_and_gradient", "matmul", "sgd_update"]
