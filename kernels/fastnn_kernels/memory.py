"""Buffers and records, as Python hands them to compiled code: by address."""

import ctypes
import functools
import math
import typing
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

LINE_BYTES = 64
FLOAT64, INT64 = np.dtype(np.float64), np.dtype(np.int64)
_read_word = ctypes.c_ssize_t.from_address


def address(array: np.ndarray | None) -> int:
    """Read as NumPy's C API reads it, after the object's header. `array.ctypes` takes five times as long."""
    assert array is None or isinstance(array, np.ndarray)
    return 0 if array is None else _read_word(id(array) + object.__basicsize__).value


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    raw = np.zeros(size * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % LINE_BYTES)


@functools.cache
def structure(annotation: Any, real: np.dtype = FLOAT64, integer: np.dtype = INT64) -> Any:
    """A named tuple's fields as a ctypes structure, which starts as zeros. Its floats have the dtype `real`."""
    if hasattr(annotation, "_fields"):
        fields = [(name, structure(field, real, integer)) for name, field in typing.get_type_hints(annotation).items()]
        return type(annotation.__name__, (ctypes.Structure,), {"_fields_": fields})
    if elements := typing.get_args(annotation):
        return structure(elements[0], real, integer) * len(elements)
    return np.ctypeslib.as_ctypes_type(real if annotation is float else integer)


@functools.cache
def record_dtype(annotation: Any, real: np.dtype = FLOAT64, integer: np.dtype = INT64) -> np.dtype:
    return np.dtype(structure(annotation, real, integer))
