"""The long way of each call: it checks, converts, names the cause of an error, and uses threads."""

import functools
import sys
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numba import from_dtype, types
from numpy import empty, ndarray
from numpy.typing import ArrayLike

from ..cpu.compilation import typed_entry
from ..cpu.threads import available_threads, mapped, spare
from . import elementwise
from .elementwise import ACTIVATION_NAMES, LOSS_NAMES
from .product import product

# The least that pays for a thread: multiply-adds of a product, and elements otherwise.
TEAM_WORK, TEAM_ELEMENTS = 1 << 24, 1 << 18
LEAST_PART = 64  # rows or columns of a product
NO_BIAS = {np.dtype(kind): empty(0, kind) for kind in (np.float32, np.float64)}


def _array(dtype: np.dtype, dimensions: int = 1, layout: str = "C", *, written: bool = False) -> types.Array:
    return types.Array(from_dtype(dtype), dimensions, layout, readonly=not written)


@functools.cache
def compiled_product(dtype: np.dtype) -> Callable[..., bool]:
    matrix, out = _array(dtype, 2, "A"), _array(dtype, 2, "A", written=True)
    return typed_entry(product, matrix, matrix, _array(dtype, 1, "A"), types.boolean, out, types.int64, types.int64)


@functools.cache
def compiled_activation(name: str, dtype: np.dtype) -> Callable[..., bool]:
    return typed_entry(elementwise.activation(name), _array(dtype), types.float64, *[_array(dtype, written=True)] * 2)


@functools.cache
def compiled_loss(name: str, dtype: np.dtype) -> Callable[..., float | None]:
    numbers = types.int64, types.float64, types.float64
    return typed_entry(elementwise.loss(name), _array(dtype), _array(dtype), *numbers, _array(dtype, written=True))


@functools.cache
def compiled_descent(dtype: np.dtype) -> Callable[..., bool]:
    return typed_entry(elementwise.descend, _array(dtype, written=True), _array(dtype), types.float64)


def matmul(x: Any, weights: Any, bias: Any, relu: bool, out: Any, threads: int | None) -> np.ndarray:
    dtype, (x, weights, *biases) = _converted(x=x, weights=weights, **({} if bias is None else {"bias": bias}))
    if x.ndim != 2 or weights.ndim != 2 or x.shape[1] != len(weights):
        raise ValueError(f"cannot multiply x of shape {x.shape} by weights of shape {weights.shape}")
    if biases and biases[0].shape != weights.shape[1:]:
        raise ValueError(f"bias has shape {biases[0].shape}, but weights has {weights.shape[1]} columns")
    x, weights = (array if array.itemsize in array.strides else array.copy() for array in (x, weights))
    addend, (rows, units) = np.ascontiguousarray(*biases or [NO_BIAS[dtype]]), (len(x), weights.shape[1])
    result = _room("out", out, (rows, units), dtype, x, weights, addend)
    team, longer = _team(threads, (rows + 8) * weights.size // TEAM_WORK * 2), max(rows, units)
    # Each part is large enough to take the same tiles as the whole, so the bits do not depend on the team.
    count = max(1, min(team, longer // LEAST_PART))
    cuts = [longer * index // count & -LEAST_PART for index in range(count)] + [longer]

    def multiply(index: int) -> None:
        part = slice(cuts[index], cuts[index + 1])
        top, left = (part, slice(None)) if rows >= units else (slice(None), part)
        done = compiled_product(dtype)(
            x[top], weights[:, left], addend[left], bool(relu), result[top, left], spare(), sys.maxsize
        )
        assert done

    mapped(multiply, range(count), team)
    return _delivered(result, out)


def activation(name: str, z: Any, slope: float | None, out: Any, threads: int | None) -> tuple[np.ndarray, np.ndarray]:
    setting = _setting(name, ACTIVATION_NAMES, slope=slope)
    dtype, (z,) = _converted(z=z)
    if not (out is None or (isinstance(out, tuple | list) and len(out) == 2)):
        raise TypeError("out must be a pair of arrays, for the value and the derivative")
    outs = out or (None, None)
    value = _room("out[0]", outs[0], z.shape, dtype, *[z] * (outs[0] is not z))
    derivative = _room("out[1]", outs[1], z.shape, dtype, z, value)
    run, (flat, values, derivatives) = compiled_activation(name, dtype), map(np.ravel, (z, value, derivative))
    _in_blocks(lambda part: run(flat[part], setting, values[part], derivatives[part]), flat.size, 1, threads)
    return _delivered(value, outs[0]), _delivered(derivative, outs[1])


def loss_and_gradient(
    name: str, outputs: Any, targets: Any, q: float | None, out: Any, threads: int | None
) -> tuple[float, np.ndarray]:
    setting = _setting(name, LOSS_NAMES, q=q)
    dtype, (outputs, targets) = _converted(outputs=outputs, targets=targets)
    if outputs.ndim != 2 or outputs.shape != targets.shape:
        raise ValueError(
            f"outputs and targets must have one shape (rows, units), not {outputs.shape} and {targets.shape}"
        )
    gradient, (rows, units) = _room("out", out, outputs.shape, dtype, outputs, targets), outputs.shape
    run, (ours, theirs, slopes) = compiled_loss(name, dtype), map(np.ravel, (outputs, targets, gradient))
    shares = _in_blocks(
        lambda part: run(ours[part], theirs[part], units, setting, 1 / rows, slopes[part]), ours.size, units, threads
    )
    return sum(shares), _delivered(gradient, out)


def sgd_update(weights: np.ndarray, gradient: Any, rate: float, threads: int | None) -> None:
    if not isinstance(weights, ndarray) or weights.dtype not in NO_BIAS or not weights.flags.writeable:
        raise TypeError("weights must be a writeable float32 or float64 array")
    _, (_, gradient) = _converted(weights=weights, gradient=gradient)
    if gradient.shape != weights.shape:
        raise ValueError(f"gradient has shape {gradient.shape}, but weights has shape {weights.shape}")
    weights, gradient = (weights.T, gradient.T) if weights.flags.fnc else (weights, gradient)
    slopes = gradient.astype(weights.dtype, copy=np.may_share_memory(gradient, weights)).ravel()
    run, flat = compiled_descent(weights.dtype), (updated := np.require(weights, None, ["C", "A", "E"])).ravel()
    _in_blocks(lambda part: run(flat[part], slopes[part], rate), flat.size, 1, threads)
    if not weights.flags.carray:
        weights[...] = updated


def _converted(**named: ArrayLike) -> tuple[np.dtype, list[Any]]:
    arrays = [np.asarray(array) for array in named.values()]
    for name, array in zip(named, arrays, strict=True):
        if array.dtype.kind not in "biuf" or (array is not named[name] and np.ma.is_masked(named[name])):
            raise TypeError(f"{name} must hold real numbers, none of them masked, but has dtype {array.dtype}")
        if not array.size:
            raise ValueError(f"{name} is empty")
    dtype = np.dtype(np.float32 if all(array.dtype == np.float32 for array in arrays) else np.float64)
    return dtype, [array if array.dtype == dtype and array.flags.aligned else array.astype(dtype) for array in arrays]


def _room(name: str, out: Any, shape: tuple[int, ...], dtype: np.dtype, *read: np.ndarray) -> np.ndarray:
    """`out`, if a kernel can write it while it reads those arrays, and otherwise a new array."""
    if out is None:
        return empty(shape, dtype)
    if not (isinstance(out, ndarray) and out.dtype == dtype and out.flags.writeable):
        raise TypeError(f"{name} must be a writeable {dtype} array")
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}, but the result has {shape}")
    is_free = type(out) is ndarray and out.flags.carray and not any(np.may_share_memory(out, array) for array in read)
    return out if is_free else empty(shape, dtype)


def _delivered(result: np.ndarray, out: Any) -> np.ndarray:
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _team(threads: Any, most: int) -> int:
    if not (threads is None or (isinstance(threads, Integral) and int(threads) > 0)):
        raise ValueError(f"threads must be None or an integer of 1 or more, not {threads!r}")
    return min(most, int(threads or 0) or available_threads()) if most > 1 else 1


def _in_blocks(run: Callable[[slice], Any], size: int, granule: int, threads: int | None) -> list[Any]:
    """They are cut by size alone, so a sum over them does not depend on the team."""
    step = max(1, TEAM_ELEMENTS // granule) * granule
    parts = [slice(start, start + step) for start in range(0, size, step)]
    return mapped(run, parts, _team(threads, size // step))


def _setting(name: str, known: Mapping[str, tuple[str, ...]], **given: Any) -> float:
    if name not in known:
        raise ValueError(f"unknown name {name!r}; choose from {', '.join(map(repr, known))}")
    if known[name] != (names := tuple(key for key, value in given.items() if value is not None)):
        raise TypeError(f"{name!r} takes the settings {list(known[name])}, not {list(names)}")
    return float(given[names[0]]) if names else 0.0
