"""Products with vectors along the depth: for a few rows or columns, where a tile would transpose or waste its lanes."""

from typing import Any

import numpy as np

from ..staging import Value, Variable, cases, kernel, loop_while, span, when
from .matrix import Matrix, Ragged, whole_then_ragged
from .packing import swapped
from .schedule.instructions import Finish
from .schedule.lowering import FEW_ROWS
from .tile import Epilogue, finished
from .tuning import TUNING


def _totals(vectors: list[Any]) -> Any:
    """A vector of each one's total. They are added by halves, so the bits do not depend on how many there are."""
    while vectors[0].lanes > len(vectors):
        half = vectors[0].lanes // 2
        vectors = [vector.part(0, half) + vector.part(half, half) for vector in vectors]
    while half := len(vectors) // 2:
        vectors = [np.add(*swapped(vectors[index], vectors[index + half], half)) for index in range(half)]
    return vectors[0]


def _tile(rows: list[Any], column: Any, width: int, depth: Value, left: Matrix, right: Matrix, end: Epilogue) -> None:
    sums = [Variable(left.splat(0)) for _ in range(len(rows) * width)]
    padded = ((k, (left, right)) for k in left.vectors(depth))
    for k, (ours, theirs) in whole_then_ragged(depth, left, right) if isinstance(left, Ragged) else padded:
        factors = [theirs.load(column + offset, k) for offset in range(width)]
        for index, total in enumerate(sums):
            total.value = total.value.plus_product(ours.load(rows[index // width], k), factors[index % width])

    totals = [_totals([total.value for total in sums[i : i + left.lanes]]) for i in range(0, len(sums), left.lanes)]
    results = [Variable(vector.part(lane, width)) for vector in totals for lane in range(0, vector.lanes, width)]
    with when(end.addend.exists):
        for row, result in zip(rows, results, strict=True):
            result.value += end.addend.row(row).load(column, width)
    for finish in cases(end.finish, Finish):
        for row, result in zip(rows, results, strict=True):
            end.result.store(row, column, finished(finish, result.value, end.slopes.row(row) + column))


def _widths(most: int, lanes: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if width <= min(most, lanes)]


@kernel(shared=True)
def dots(rows: Any, columns: Value, depth: Value, left: Matrix, right: Matrix, end: Epilogue) -> None:
    """`end.result` = epilogue(left @ right.T). Each row of `right` is read once for `FEW_ROWS` of `left`."""
    for top in span(rows, FEW_ROWS):
        column, bottom = Variable(0), np.minimum(top + FEW_ROWS, rows)
        for width in _widths(4, left.lanes):
            for _ in loop_while(lambda: column.value + width <= columns):
                for row in span(bottom, TUNING.dot_rows, start=top):
                    strip = [np.minimum(row + offset, rows - 1) for offset in range(TUNING.dot_rows)]
                    _tile(strip, column.value, width, depth, left, right, end)
                column.value += width


@kernel()
def dots_of_row(columns: Value, depth: Value, left: Matrix, right: Matrix, end: Epilogue) -> None:
    column = Variable(0)
    for width in _widths(8, left.lanes):
        for _ in loop_while(lambda: column.value + width <= columns):
            _tile([0], column.value, width, depth, left, right, end)
            column.value += width
