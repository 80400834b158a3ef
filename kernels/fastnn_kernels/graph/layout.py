"""Where each parameter lies in one flat buffer.

Every row starts on a cache line and is padded with zeros to the next, so kernels work in whole
vectors of any width up to a line. Every kernel keeps the padding zero.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..memory import LINE_BYTES

FEW_UNITS = 4  # sparse rows pay for each unit of a first layer that is stored by unit
SUM_DEPTH = 40  # adding up a dot product's lanes costs as much as this much more depth


class Segment(NamedTuple):
    """A matrix in the flat buffer, as it is stored."""

    start: int
    rows: int
    columns: int
    stride: int
    transposed: bool = False

    def view(self, buffer: np.ndarray) -> np.ndarray:
        padded = buffer[self.start : self.start + self.rows * self.stride].reshape(self.rows, self.stride)
        stored = padded[:, : self.columns]
        return stored.T if self.transposed else stored


def row_stride(columns: int, dtype: np.dtype) -> int:
    lines = -(-columns * dtype.itemsize // LINE_BYTES)
    # With an even number of lines, a column's elements would crowd into a few cache sets.
    return (lines | 1 if lines >= 8 else lines) * LINE_BYTES // dtype.itemsize


def suits_dots(depth: int, columns: int, dtype: np.dtype) -> bool:
    """Whether a product's columns leave so many lanes empty that its vectors are better laid along its depth."""
    lanes = LINE_BYTES // dtype.itemsize
    deep, wide = (-(-count // lanes) * lanes for count in (depth, columns))
    return 5 * columns * deep <= 4 * depth * wide and columns * (deep + SUM_DEPTH) <= depth * wide


class Layout:
    """Parameters lie in the order given. A vector is a matrix of one row."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype, by_rows: Container[str] = ()) -> None:
        self.shapes, self.dtype, self.size = shapes, dtype, 0
        self.segments: dict[str, Segment] = {}
        for name, shape in shapes.items():
            rows, columns = (1, *shape)[-2:]
            transposed = suits_dots(rows, columns, dtype) and (self.size > 0 or columns <= FEW_UNITS)
            transposed &= name not in by_rows
            rows, columns = (columns, rows) if transposed else (rows, columns)
            self.segments[name] = Segment(self.size, rows, columns, row_stride(columns, dtype), transposed)
            self.size += rows * row_stride(columns, dtype)

    def places(self, names: Iterable[str]) -> np.ndarray:
        """Where these parameters' numbers lie in the buffer, one after another and without the padding."""
        views = self.views(np.arange(self.size))
        return np.concatenate([views[name].ravel() for name in names])

    def views(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """Each parameter's part of `buffer`, in its own shape."""
        matrices = {name: segment.view(buffer) for name, segment in self.segments.items()}
        return {name: matrix[0] if len(self.shapes[name]) == 1 else matrix for name, matrix in matrices.items()}
