"""Tables on the device: the user's own, and the converted copies that programs read."""

from typing import Any

import numpy as np
from numba import cuda

from . import launches
from .runtime import Buffer, limits

SURVEY_THREADS = 1 << 15


class DeviceTable:
    """A two-dimensional array in device memory, of any real dtype and non-negative strides."""

    def __init__(
        self, address: int, shape: tuple[int, ...], steps: tuple[int, ...], dtype: np.dtype, owner: Any
    ) -> None:
        self.address, self.shape, self.steps, self._owner = address, shape, steps, owner
        self.dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype

    @staticmethod
    def uploaded(array: np.ndarray) -> "DeviceTable":
        native = array.dtype.newbyteorder("=")
        array = array.astype(np.float32 if native == np.float16 else native, copy=False)
        by_column = array.flags.f_contiguous and not array.flags.c_contiguous
        buffer, (rows, columns) = Buffer.of(array.T if by_column else array), array.shape
        return DeviceTable(buffer.address, array.shape, (1, rows) if by_column else (columns, 1), array.dtype, buffer)

    @staticmethod
    def borrowed(array: Any) -> "DeviceTable":
        """From anything with `__cuda_array_interface__`, such as a CuPy array or a PyTorch tensor."""
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        steps = tuple(stride // dtype.itemsize for stride in interface.get("strides") or ()) or (shape[1], 1)
        cuda.synchronize()  # whatever stream is writing it
        return DeviceTable(interface["data"][0], shape, steps, dtype, array)

    def converted(self, dtype: np.dtype, scaling: tuple[np.ndarray, ...] | None) -> "DeviceTable":
        """C-ordered, of `dtype`, and with each column mapped to (x − offset) × factor."""
        rows, columns = self.shape
        if scaling is None and (self.dtype, self.steps) == (dtype, (columns, 1)):
            return self
        target, numbers = Buffer(rows * columns, dtype), scaling and Buffer.of(np.concatenate(scaling))
        arguments = (numbers.address if numbers else 0, target.address, dtype.type(0))
        launches.convert(*_grid(target.size), self.address, rows, columns, *self.steps, self.dtype.type(0), *arguments)
        return DeviceTable(target.address, self.shape, (columns, 1), dtype, (target, numbers, self))

    def surveyed(self, subset: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Each column's mean, variance, minimum and maximum. A NaN makes the maximum infinite."""
        rows, columns = self.shape[0] if subset is None else len(subset), self.shape[1]
        parts = max(1, min(rows // 16, SURVEY_THREADS // columns))
        results, chosen = (
            Buffer(5 * parts * columns, np.float64),
            None if subset is None else Buffer.of(subset.astype(np.int32)),
        )
        arguments = (chosen.address if chosen else 0, parts, results.address)
        launches.survey(
            *_grid(parts * columns), self.address, rows, columns, *self.steps, self.dtype.type(0), *arguments
        )
        origins, totals, squares, lows, highs = results.read().reshape(5, parts, columns)
        with np.errstate(all="ignore"):
            gap = totals.sum(0) / rows
            return origins[0] + gap, np.maximum(squares.sum(0) / rows - gap * gap, 0), lows.min(0), highs.max(0)


def _grid(elements: int) -> tuple[int, int]:
    threads = limits().block_threads
    return min(-(-elements // threads), 8 * limits().processors), threads
