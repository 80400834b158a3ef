"""The same calls in `@njit` code: on one thread, on arrays of one float dtype, and with names that are literals."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import literally, types
from numba.core.errors import TypingError
from numba.extending import overload

from ..cpu.compilation import inner
from ..cpu.tuning import SPARE_BYTES
from . import calls, elementwise
from .product import product

UNLIMITED = sys.maxsize
_linked = functools.cache(inner)


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _require_reals(*arrays: Any, dimensions: int | None = None) -> None:
    given = [array for array in arrays if not _is_absent(array)]
    alike = all(isinstance(array, types.Array) and array.dtype == given[0].dtype for array in given)
    if not (
        alike and given[0].dtype in (types.float32, types.float64) and given[0].ndim == (dimensions or given[0].ndim)
    ):
        raise TypingError(f"here the arrays must be all float32 or all float64, of the right dimensions, not {given}")


def _literal(name: Any, known: Mapping[str, tuple[str, ...]], setting: Any) -> str:
    if name.literal_value not in known or bool(known[name.literal_value]) == _is_absent(setting):
        raise TypingError(f"{name.literal_value!r} is unknown, or has the wrong settings; there are {known}")
    return name.literal_value


@overload(calls.matmul, strict=False)
def _matmul(x: Any, weights: Any, bias: Any = None, relu: Any = False, out: Any = None) -> Any:
    _require_reals(x, weights, bias, out, dimensions=2)
    run = _linked(product)

    def matmul(x: Any, weights: Any, bias: Any = None, relu: Any = False, out: Any = None) -> Any:
        shape, spare = (len(x), weights.shape[1]), np.empty(SPARE_BYTES, np.uint8)
        addend = np.empty(0, x.dtype) if bias is None else np.ascontiguousarray(bias)
        result = np.empty(shape, x.dtype) if out is None else out
        if result.shape != shape or (bias is not None and not len(addend)):
            raise ValueError("matmul needs shapes (rows, inputs), (inputs, units) and (units,), and out (rows, units)")
        room = np.int64(spare.ctypes.data)
        if not run(x, weights, addend, relu, result, room, UNLIMITED):
            apart = np.empty(shape, x.dtype)
            if not run(x.copy(), weights.copy(), addend, relu, apart, room, UNLIMITED):
                raise ValueError("matmul needs shapes (rows, inputs), (inputs, units) and (units,), none of them 0")
            for index, value in np.ndenumerate(apart):
                result[index] = value
        spare[0] = 0  # which keeps it alive until here
        return result

    return matmul


@overload(calls.activation, strict=False, prefer_literal=True)
def _activation(name: Any, z: Any, slope: Any = None, out: Any = None) -> Any:
    if not isinstance(name, types.StringLiteral):
        return lambda name, z, slope=None, out=None: literally(name)
    _require_reals(z, *([] if _is_absent(out) else out))
    run = _linked(elementwise.activation(_literal(name, elementwise.ACTIVATION_NAMES, slope)))

    def activation(name: Any, z: Any, slope: Any = None, out: Any = None) -> Any:
        value, derivative = (np.empty(z.shape, z.dtype), np.empty(z.shape, z.dtype)) if out is None else out
        if not value.shape == derivative.shape == z.shape:
            raise ValueError("out must be two arrays of the shape of z")
        if not run(z.ravel(), 0.0 if slope is None else slope, value.reshape(-1), derivative.reshape(-1)):
            raise ValueError("out overlaps z, or itself")
        return value, derivative

    return activation


@overload(calls.loss_and_gradient, strict=False, prefer_literal=True)
def _loss_and_gradient(name: Any, outputs: Any, targets: Any, q: Any = None, out: Any = None) -> Any:
    if not isinstance(name, types.StringLiteral):
        return lambda name, outputs, targets, q=None, out=None: literally(name)
    _require_reals(outputs, targets, out, dimensions=2)
    run = _linked(elementwise.loss(_literal(name, elementwise.LOSS_NAMES, q)))

    def loss_and_gradient(name: Any, outputs: Any, targets: Any, q: Any = None, out: Any = None) -> Any:
        gradient, (rows, units) = np.empty(outputs.shape, outputs.dtype) if out is None else out, outputs.shape
        if not (outputs.size and outputs.shape == targets.shape == gradient.shape):
            raise ValueError("outputs, targets and out must have one shape (rows, units), and not be empty")
        loss = run(outputs.ravel(), targets.ravel(), units, 0.0 if q is None else q, 1 / rows, gradient.reshape(-1))
        if loss is None:
            raise ValueError("out overlaps outputs or targets")
        return loss + 0.0, gradient

    return loss_and_gradient


@overload(calls.sgd_update, strict=False)
def _sgd_update(weights: Any, gradient: Any, learning_rate: Any) -> Any:
    _require_reals(weights, gradient)
    if weights.layout != "C" or not weights.mutable:
        raise TypingError(f"in compiled code weights must be writeable and C-contiguous, not {weights}")
    run = _linked(elementwise.descend)

    def sgd_update(weights: Any, gradient: Any, learning_rate: Any) -> None:
        if weights.shape != gradient.shape:
            raise ValueError("weights and gradient must have one shape")
        if not run(weights.ravel(), gradient.ravel(), np.float64(learning_rate)):
            run(weights.ravel(), gradient.flatten(), np.float64(learning_rate))

    return sgd_update
