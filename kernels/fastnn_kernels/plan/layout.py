"""Where each parameter lies in one flat buffer.

Every row starts on a cache line and is padded with zeros to the next, so kernels work in whole
vectors of any width up to a line. Every kernel keeps the padding zero.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .stages import Affine, Normalization, Stage

LINE_BYTES = 64
FEW_UNITS = 4  # sparse rows pay for each unit of a first layer that is stored by unit
SUM_DEPTH = 40  # adding up a dot product's lanes costs as much as this much more depth


class NormRow(IntEnum):
    """The rows of a normalisation's segment."""

    GAIN = 0
    SHIFT = 1
    MEAN = 2
    VARIANCE = 3
    MASS = 4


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


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    raw = np.zeros(size * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % LINE_BYTES)


class Layout:
    """For each stage, its segments: weights then bias, or the rows of `NormRow`."""

    def __init__(self, inputs: int, stages: Sequence[Stage], dtype: DTypeLike) -> None:
        self.inputs = inputs
        self.stages = tuple(stages)
        self.dtype: np.dtype = np.dtype(dtype)
        self.size = 0
        self.segments = [self._place_stage(stage) for stage in self.stages]
        self._key = (inputs, self.stages, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def width(self, depth: int) -> int:
        """The number of columns after the first `depth` stages."""
        return self.stages[depth - 1].width if depth else self.inputs

    def views(self, buffer: np.ndarray) -> list[list[np.ndarray]]:
        """Each stage's arrays in `buffer`: (inputs, units) weights and a bias, or the `NormRow`s."""
        arrays = []
        for stage, segments in zip(self.stages, self.segments, strict=True):
            views = [segment.view(buffer) for segment in segments]
            if isinstance(stage, Normalization):
                arrays.append(list(views[0]))
            else:
                arrays.append([*views[:1], *(bias[0] for bias in views[1:])])
        return arrays

    def _place_stage(self, stage: Stage) -> tuple[Segment, ...]:
        if isinstance(stage, Normalization):
            return (self._place(len(NormRow), stage.width),)
        if not isinstance(stage, Affine):
            return ()
        if suits_dots(stage.inputs, stage.width, self.dtype) and (self.size or stage.width <= FEW_UNITS):
            weights = self._place(stage.width, stage.inputs)._replace(transposed=True)
        else:
            weights = self._place(stage.inputs, stage.width)
        return (weights, self._place(1, stage.width)) if stage.bias else (weights,)

    def _place(self, rows: int, columns: int) -> Segment:
        segment = Segment(self.size, rows, columns, row_stride(columns, self.dtype))
        self.size += rows * segment.stride
        return segment
