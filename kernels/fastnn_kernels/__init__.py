"""fastnn's kernels. They know arrays and numbers only; the names here offer them on plain arrays."""

from .arrays import activation, loss_and_gradient, matmul, sgd_update

__all__ = ["activation", "loss_and_gradient", "matmul", "sgd_update"]
