"""Checks of whole buffers, at the speed of memory."""

from typing import Any

import numpy as np
from numba import types

from ..memory import address
from ..staging import Pointer, Value, Variable, constant, kernel, span
from .compilation import entry, inner
from .tuning import lanes_of

VECTORS_AT_ONCE = 4


@kernel(types.CPointer(types.float64))
def doubles(place: Value) -> Pointer:
    return Pointer.at(place, np.float64)


@kernel(types.CPointer(types.float32))
def _singles(place: Value) -> Pointer:
    return Pointer.at(place, np.float32)


@kernel(types.boolean, shared=True)
def bounded(values: Pointer, count: Value, limit: Value) -> Any:
    """Whether no value is NaN or larger in size than `limit`. Without its sign, a float's bits order as it does."""
    integer = np.dtype(f"i{values.dtype.itemsize}")
    bits, lanes = Pointer(values.llvm, integer), VECTORS_AT_ONCE * lanes_of(integer)
    whole, largest = count & -lanes, Variable(constant(0, integer))
    for width, first, stop in ((lanes, 0, whole), (1, whole, count)):
        top = Variable(largest.value.broadcast(width))
        for index in span(stop, width, start=first):
            top.value = np.maximum(top.value, bits.load(index, width) & np.iinfo(integer).max)
        largest.value = top.value.reduce(np.maximum)
    return largest.value <= limit.astype(values.dtype).view(integer)


@inner
def bounded_at(place: int, count: int, double: bool, limit: float) -> bool:
    """By address, so that one compilation serves every kind of array."""
    return bounded(doubles(place), count, limit) if double else bounded(_singles(place), count, limit)


@entry
def _scan(place: int, count: int, double: bool, limit: float) -> bool:
    return bounded_at(place, count, double, limit)


def all_bounded(values: np.ndarray, limit: float) -> bool:
    """For an array of float32 or float64, which is copied unless it is contiguous."""
    flat = values.ravel("K")
    return _scan(address(flat), flat.size, flat.itemsize == 8, limit)
