"""A product of arrays where they lie: which of the engine's tiles takes it, and its masked edge."""

from typing import Any

import numpy as np

from ..cpu.compilation import inner
from ..cpu.dots import dots
from ..cpu.matrix import Matrix, Ragged, Strided, address_of, corner, exists, first_element, item_bytes, pointer, shift
from ..cpu.product import NOTHING, as_panels, multiply
from ..cpu.schedule.instructions import Finish
from ..cpu.schedule.lowering import FEW_ROWS
from ..cpu.tile import Epilogue, by_floats
from ..cpu.tuning import DEPTH_BLOCK, PACKED_BYTES, TUNING

RECTIFY, VECTOR_BYTES = int(Finish.RECTIFY), TUNING.vector_bytes
LEAST_DOT_DEPTH = 24
SWAPPED_ROWS = 2048  # of a narrow result that is made as its transpose, at a time


@inner
def _by_tiles(
    rows: int, columns: int, depth: int, left: Strided, right: Matrix, transposed: bool, end: Epilogue, spare: Any
) -> None:
    whole = columns & -(VECTOR_BYTES // item_bytes(spare))
    multiply(rows, whole, depth, left, right, transposed, end, 0, spare)
    rest = columns - whole
    if rest:
        result = Ragged(shift(end.result.data, whole), end.result.stride, rest)
        addend = Ragged(shift(end.addend.data, whole * exists(end.addend)), end.addend.stride, rest)
        for k in range(0, depth, DEPTH_BLOCK):
            part = min(DEPTH_BLOCK, depth - k)
            panels = as_panels(
                0, rest, part, corner(right, whole, k) if transposed else corner(right, k, whole), transposed, spare
            )
            factor = Strided(shift(left.data, k * left.column_step), left.row_step, left.column_step)
            by_floats(
                rows,
                rest,
                part,
                factor,
                panels,
                Epilogue(result, addend, end.finish if k + part == depth else NOTHING, end.slopes),
            )
            addend = result


@inner
def _strided(array: np.ndarray) -> Strided:
    """An axis of one element counts as contiguous."""
    steps = array.strides[0] // array.itemsize, array.strides[1] // array.itemsize
    return Strided(first_element(array), steps[0] if array.shape[0] > 1 else 1, steps[1] if array.shape[1] > 1 else 1)


@inner
def _steps_are_whole(array: np.ndarray) -> bool:
    """In a field of records they need not be."""
    (rows, columns), (down, across) = array.shape, array.strides
    return (down * (rows > 1) | across * (columns > 1)) & (array.itemsize - 1) == 0


@inner
def _extent(array: np.ndarray) -> tuple[int, int]:
    low = high = address_of(first_element(array))
    for axis in range(array.ndim):
        reach = array.strides[axis] * (array.shape[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + array.itemsize


@inner
def overlap(first: np.ndarray, second: np.ndarray) -> bool:
    (low, high), (other_low, other_high) = _extent(first), _extent(second)
    return first.size > 0 and low < other_high and other_low < high


def product(x: Any, weights: Any, bias: Any, relu: bool, out: Any, room: int, most_work: int) -> bool:
    """False, with nothing done, unless the shapes agree and each array lies by rows or by columns."""
    (rows, depth), columns = x.shape, weights.shape[1]
    left, right, result = _strided(x), _strided(weights), _strided(out)
    if len(weights) != depth or out.shape != (rows, columns) or len(bias) not in (0, columns):
        return False
    if not 0 < (rows + FEW_ROWS) * depth * columns <= most_work or not rows:
        return False
    if 1 not in (left.row_step, left.column_step) or 1 not in (right.row_step, right.column_step):
        return False
    if result.column_step != 1 or (len(bias) > 1 and bias.strides[0] != bias.itemsize):
        return False
    if not (_steps_are_whole(x) and _steps_are_whole(weights) and _steps_are_whole(out)):
        return False
    if overlap(x, out) or overlap(weights, out) or overlap(bias, out):
        return False

    spare, lanes = pointer(room, left.data), VECTOR_BYTES // x.itemsize
    none, finish = Matrix(pointer(0, spare), np.int64(0)), np.int64(RECTIFY if relu else NOTHING)
    addend = Matrix(first_element(bias), np.int64(0)) if len(bias) else none
    end, narrow = Epilogue(Matrix(result.data, result.row_step), addend, finish, none), 2 * columns <= lanes
    by_column = right.row_step == 1 and depth > 1

    if left.column_step == 1 and depth >= LEAST_DOT_DEPTH and (narrow or (by_column and rows <= FEW_ROWS)):
        factors = Ragged(right.data, right.column_step, depth)
        if not by_column and depth * columns * x.itemsize <= PACKED_BYTES and rows > FEW_ROWS:
            factors, by_column = Ragged(spare, depth, depth), True
            for column in range(columns):
                for k in range(depth):
                    spare[column * depth + k] = weights[k, column]
        if by_column:
            dots(rows, columns, depth, Ragged(left.data, left.row_step, depth), factors, end)
            return True

    # Where x lies by columns, a narrow result is made as its transpose, whose vectors are full.
    swaps = narrow and left.column_step != 1 and rows > FEW_ROWS
    for top in range(0, rows, SWAPPED_ROWS if swaps else rows):
        count, transposed = min(SWAPPED_ROWS, rows - top), right.column_step != 1
        sizes, factor, other = (
            (rows, columns),
            left,
            Matrix(right.data, right.column_step if transposed else right.row_step),
        )
        if swaps:
            sizes, factor, transposed = (columns, count), Strided(right.data, right.column_step, right.row_step), False
            other, end = (
                Matrix(shift(left.data, top), left.column_step),
                Epilogue(Matrix(spare, count), none, np.int64(NOTHING), none),
            )
        _by_tiles(sizes[0], sizes[1], depth, factor, other, transposed, end, spare)
        for row in range(count * swaps):
            for column in range(columns):
                value = spare[column * count + row]
                value = value + bias[column] if len(bias) else value
                out[top + row, column] = 0 if relu and value < 0 else value
    return True
