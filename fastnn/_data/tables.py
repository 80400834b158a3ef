"""From whatever the user has to an array of finite real numbers, or an error that names the cause."""

import datetime
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from fastnn_kernels.cpu.job import ELEMENTS
from fastnn_kernels.cpu.scanning import all_bounded

from .device import DeviceFeatures, is_on_device, to_host

BLOCK_BYTES = 256 << 10  # of a large array, taken at a time so that temporaries stay in the cache
SMALL_BYTES = 16 << 20  # an array up to this size may be copied, where that makes rows faster to gather
SCAN_BYTES = 64 << 20  # checked in one call, which cannot be interrupted and may wait for a disk
MOST_LISTED = 256
# What compiled code can take from the user with no check in Python.
PLAIN_TYPES = frozenset([np.ndarray, np.memmap])
PLAIN_DTYPES = frozenset([*ELEMENTS, np.dtype(bool)])
_PLAIN_ITEMS = frozenset([list, tuple, np.ndarray, int, float, bool, str, np.str_, *(kind.type for kind in ELEMENTS)])
_SCANNED = {np.dtype(kind): float(np.finfo(kind).max) for kind in (np.float32, np.float64)}
_FRAME_LIBRARIES = {"pandas", "polars", "pyarrow", "narwhals", "modin", "cudf", "dask", "_duckdb", "ibis", "pyspark"}


def real_array(values: Any, name: str, dtype: np.dtype | None = None) -> np.ndarray:
    """`values` as an array of finite numbers, which also fit `dtype` if it is given."""
    return check_range(values, _numeric(values, name), name, dtype)


def check_range(values: Any, array: np.ndarray, name: str, dtype: np.dtype | None = None) -> np.ndarray:
    """`array`, which was made from `values`, if it is finite and fits `dtype`."""
    if array.dtype.kind == "f" and array.size:
        narrowed = dtype if dtype is not None and dtype.itemsize < array.itemsize else None
        limit = float(np.finfo(np.float64 if narrowed is None else narrowed).max)
        if not _all_within(array, limit):
            raise _out_of_range(values, array, name, limit)
    return array


def all_finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or _all_within(array, math.inf)


def _all_within(array: np.ndarray, limit: float) -> bool:
    """Whether no value is NaN, infinite, or larger in size than `limit`."""
    if array.dtype not in _SCANNED:
        return all(_all_within(block.astype(np.float64), limit) for block in row_blocks(array))
    limit = min(limit, _SCANNED[array.dtype])
    if numba.config.DISABLE_JIT:
        return all((np.abs(block) <= limit).all() for block in row_blocks(array))
    if array.flags.forc and array.nbytes <= SCAN_BYTES:
        return all_bounded(array, limit)
    return all(all_bounded(block, limit) for block in row_blocks(array))


def feature_table(values: Any, name: str, dtype: np.dtype | None) -> Any:
    if isinstance(values, DeviceFeatures) or is_on_device(values):
        return DeviceFeatures(getattr(values, "original", values), name, dtype)
    array = real_array(values, name, dtype)
    if array.ndim and not len(array):
        raise ValueError(f"{name} has no rows")
    if array.ndim != 2:
        advice = "reshape(-1, 1) makes one column, and reshape(1, -1) one row"
        advice = advice if array.ndim < 2 else f"reshape(len({name}), -1) flattens each row"
        raise ValueError(f"{name} must have two dimensions, (rows, inputs), but has shape {array.shape}; {advice}")
    if not array.shape[1]:
        raise ValueError(f"{name} has no columns")
    return array


def from_list(values: list[Any]) -> Any:
    """A short list as an array; or the list itself, if it is ragged or NumPy might drop a mask."""
    if len(values) <= MOST_LISTED and _PLAIN_ITEMS.issuperset(map(type, values)):
        try:
            return np.array(values)
        except ValueError:
            pass
    return values


def for_many_passes(table: Any) -> Any:
    """The table with contiguous rows, if it is small enough to copy."""
    scattered = isinstance(table, np.ndarray) and table.ndim == 2 and table.strides[1] != table.itemsize
    return np.ascontiguousarray(table) if scattered and table.nbytes <= SMALL_BYTES else table


def row_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The array in pieces that fit the cache, each along its longest stride."""
    if array.nbytes <= BLOCK_BYTES:
        yield array
        return
    array = array.T if abs(array.strides[0]) < abs(array.strides[-1]) and array.shape[-1] > 1 else array
    rows = max(1, BLOCK_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        yield array[start : start + rows]


def first_where(array: np.ndarray, test: Any) -> tuple[int, ...] | None:
    """The index of the first element for which `test` holds, without a mask as large as the array."""
    rows = max(1, BLOCK_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), rows):
        if (found := test(array[start : start + rows])).any():
            row, *rest = np.unravel_index(found.argmax(), found.shape)
            return (start + int(row), *map(int, rest))
    return None


def cell(name: str, index: tuple[int, ...], values: Any = None) -> str:
    """How an error names an element, such as X[3, 1] (column 'age')."""
    names = column_names(values)
    column = f" (column {names[index[1]]!r})" if names and len(index) == 2 else ""
    return f"{name}[{', '.join(map(str, index))}]{column}"


def is_frame(values: Any) -> bool:
    """Whether it is from a library of data frames. Narwhals is slow to import, so it waits until one is seen."""
    return _is_frame_type(values.__class__)


@functools.lru_cache(64)
def _is_frame_type(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] in _FRAME_LIBRARIES for base in kind.__mro__)


@functools.cache
def _frames() -> Any:
    from . import frames

    return frames


def column_names(values: Any) -> tuple[str, ...] | None:
    return _frames().frame_names(values) if is_frame(values) else None


def check_names(names: tuple[str, ...] | None, fitted: tuple[str, ...] | None, name: str) -> None:
    if names is None or fitted is None or names == fitted:
        return
    if sorted(names) == sorted(fitted):
        moved = [f"{got!r} where {want!r} was" for got, want in zip(names, fitted, strict=True) if got != want]
        raise ValueError(f"{name} has its columns in another order than at the first fit: {_some(moved)}")
    # A frame made from a bare array has numbers for names, which say nothing about its columns.
    if tuple(map(str, range(len(names)))) not in (names, fitted):
        missing, new = ([repr(x) for x in a if x not in b] for a, b in ((fitted, set(names)), (names, set(fitted))))
        raise ValueError(f"{name} has other columns than at the first fit: missing {_some(missing)}; new {_some(new)}")


def _some(items: list[str], most: int = 6) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "") or "none"


def _numeric(values: Any, name: str) -> np.ndarray:
    if type(values) is not np.ndarray:
        if is_frame(values):
            values = _frames().frame_array(values, name)
        elif is_on_device(values):
            values = to_host(values)  # targets and weights are checked here
        elif hasattr(values, "tocsr"):
            raise TypeError(f"{name} cannot be sparse; pass {name}.toarray()")
        elif any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values])):
            raise ValueError(f"{name} has masked values; fill them or drop their rows")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal lengths") from error

    kind = array.dtype.kind
    if kind in "OUST" and array.size:
        if not array.ndim:
            raise TypeError(f"{name} must be an array, a list or a DataFrame of numbers, not {type(values).__name__}")
        return from_objects(np.asarray(values, object), functools.partial(cell, name))
    if kind == "c":
        raise ValueError(f"{name} has complex values; pass their real and imaginary parts as columns")
    if kind not in "biuf" and array.size:
        raise ValueError(f"{name} has dtype {array.dtype}, not plain numbers; convert it first")
    if kind not in "biuf" or array.itemsize > 8:
        with np.errstate(over="ignore"):
            return array.astype(np.float64) if array.size else np.empty(array.shape)
    return array


def from_objects(objects: np.ndarray, where: Callable[[tuple[int, ...]], str]) -> np.ndarray:
    """The objects as float64. `where(index)` is how an error names one."""
    refused = {kind for kind in set(map(type, objects.flat)) if not _is_real(kind)}
    if not refused:
        try:
            return objects.astype(np.float64)
        except OverflowError as error:
            index = next(index for index, item in np.ndenumerate(objects) if abs(item) > sys.float_info.max)
            raise ValueError(f"{where(index)} is an integer too large for float64") from error
    index = next(index for index, item in np.ndenumerate(objects) if type(item) in refused)
    if isinstance(item := objects[index], str | bytes):
        raise ValueError(f"{where(index)} is the text {item[:40]!r}; encode text as numbers first")
    for kind, word in ((datetime.date, "date"), (datetime.time, "time of day"), (datetime.timedelta, "duration")):
        if isinstance(item, kind):
            raise ValueError(f"{where(index)} is a {word}; convert it to a number, in a unit such as days or seconds")
    raise ValueError(f"{where(index)} is {item!r:.60}, a missing value or not a real number")


def _is_real(kind: type) -> bool:
    return hasattr(kind, "__float__") and not issubclass(
        kind, str | bytes | np.complexfloating | np.ndarray | np.datetime64 | np.timedelta64
    )


def _out_of_range(values: Any, array: np.ndarray, name: str, limit: float) -> ValueError:
    array = np.atleast_1d(array)
    index = first_where(array, lambda block: ~(np.abs(block, dtype=np.float64) <= limit))
    assert index is not None
    value, where = float(array[index]), cell(name, index, values)
    if math.isfinite(value):
        return ValueError(f'{where} is {value:g}, too large for float32; scale it, or use dtype="float64"')
    return ValueError(f"{where} is {'NaN' if math.isnan(value) else 'infinite'}; fill it or drop its row")
