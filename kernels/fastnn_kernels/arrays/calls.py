"""The calls from Python. Results are float32 if every array is, and float64 otherwise.

A call on one row must cost less than NumPy's, so each first tries its arrays as they are, and leaves the
rest to `checked`. Every lookup and every local here shows in that call's time.
"""

from typing import Any

from numpy import empty, ndarray

from ..cpu.threads import spare
from . import checked
from .checked import (
    NO_BIAS,
    TEAM_ELEMENTS,
    TEAM_WORK,
    compiled_activation,
    compiled_descent,
    compiled_loss,
    compiled_product,
)
from .elementwise import ACTIVATION_NAMES, LOSS_NAMES

ALONE = (None, 1)  # `threads` that need no check


def matmul(
    x: Any, weights: Any, bias: Any = None, *, relu: bool = False, out: Any = None, threads: int | None = None
) -> ndarray:
    """x @ weights + bias, for shapes (rows, inputs), (inputs, units) and (units,); rectified if `relu`."""
    if type(x) is type(weights) is ndarray and (dtype := x.dtype) is weights.dtype and threads in ALONE:
        try:
            addend, result = NO_BIAS[dtype], empty((len(x), weights.shape[1]), dtype) if out is None else out
            if bias is not None:
                addend = bias if type(bias) is ndarray and len(bias) else None  # type: ignore[assignment]
            if type(result) is ndarray and compiled_product(dtype)(
                x, weights, addend, relu, result, spare(), TEAM_WORK
            ):
                return result
        except (LookupError, TypeError):
            pass
    return checked.matmul(x, weights, bias, relu, out, threads)


def activation(
    name: str, z: Any, *, slope: float | None = None, out: Any = None, threads: int | None = None
) -> tuple[ndarray, ndarray]:
    """An elementwise activation's value and derivative at each of `z`. `slope` is for "leaky_relu"."""
    is_plain = type(z) is ndarray and (dtype := z.dtype) in NO_BIAS and 0 < z.size <= TEAM_ELEMENTS
    if is_plain and threads in ALONE and ACTIVATION_NAMES.get(name) == (() if slope is None else ("slope",)):
        try:
            value, derivative = (empty(shape := z.shape, dtype), empty(shape, dtype)) if out is None else out
            fits = out is None or (_is_like(value, z) and _is_like(derivative, z))
            if fits and compiled_activation(name, dtype)(z.ravel(), slope or 0.0, value.ravel(), derivative.ravel()):
                return value, derivative
        except (TypeError, ValueError):
            pass
    return checked.activation(name, z, slope, out, threads)


def loss_and_gradient(
    name: str, outputs: Any, targets: Any, *, q: float | None = None, out: Any = None, threads: int | None = None
) -> tuple[float, ndarray]:
    """The mean over rows of the sum over columns of a loss, and its gradient by `outputs`.

    Both arrays are (rows, units). "cross_entropy", "binary_cross_entropy" and "poisson" take logits.
    """
    is_plain = type(outputs) is ndarray and (dtype := outputs.dtype) in NO_BIAS and 0 < outputs.size <= TEAM_ELEMENTS
    if is_plain and threads in ALONE and LOSS_NAMES.get(name) == (() if q is None else ("q",)):
        try:
            (rows, units), gradient = outputs.shape, empty(outputs.shape, dtype) if out is None else out
            if _is_like(targets, outputs) and (out is None or _is_like(out, outputs)):
                arguments = outputs.ravel(), targets.ravel(), units, q or 0.0, 1 / rows, gradient.ravel()
                if (loss := compiled_loss(name, dtype)(*arguments)) is not None:
                    return loss, gradient
        except (TypeError, ValueError):
            pass
    return checked.loss_and_gradient(name, outputs, targets, q, out, threads)


def sgd_update(weights: ndarray, gradient: Any, learning_rate: float, *, threads: int | None = None) -> None:
    """weights −= learning_rate × gradient, in place."""
    is_plain = type(gradient) is ndarray and (dtype := gradient.dtype) in NO_BIAS and 0 < gradient.size <= TEAM_ELEMENTS
    if is_plain and threads in ALONE and _is_like(weights, gradient):
        try:
            if compiled_descent(dtype)(weights.ravel(), gradient.ravel(), learning_rate):
                return
        except TypeError:
            pass
    checked.sgd_update(weights, gradient, float(learning_rate), threads)


def _is_like(array: Any, other: ndarray) -> bool:
    """So that its `ravel` is a view that matches the other's."""
    return (
        type(array) is ndarray
        and array.dtype is other.dtype
        and array.shape == other.shape
        and array.flags.c_contiguous
    )
