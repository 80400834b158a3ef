"""The register tile, and the loops that cover a block with tiles.

A tile holds height × width vectors of the result in registers. For each k it loads `width` vectors
of the right operand, and adds their products with one broadcast element of each of `height` rows
of the left. Each element is summed in order of k, so its bits do not depend on the tile's shape.
"""

from typing import Any, NamedTuple

import numpy as np

from ..formulas.activations import relu
from ..plan.ops import Finish
from ..staging import Pointer, Value, Variable, cases, kernel, loop_while, span, when
from .matrix import Matrix, Strided
from .tuning import PREFETCH_DEPTH, TUNING


class Panels(NamedTuple):
    """The right operand, as panels of `TUNING.panel_vectors` vectors a row: packed, or where it lies."""

    data: Pointer
    stride: Any
    panel_step: Any


class Epilogue(NamedTuple):
    """result = finish(sums + addend), where a null addend is left out."""

    result: Matrix
    addend: Matrix
    finish: Any
    slopes: Matrix


def finished(finish: Finish, value: Any, slopes: Pointer) -> Any:
    if finish == Finish.RECTIFY:
        return relu(value)[0]
    if finish == Finish.MASK:
        return np.where(slopes.load(0, value.lanes) > 0, value, 0)
    return value * slopes.load(0, value.lanes) if finish == Finish.MULTIPLY else value


def _tile(rows: list[Any], columns: list[Any], depth: Value, left: Strided, right: Panels, end: Epilogue) -> None:
    lanes, per_panel = end.result.lanes, TUNING.panel_vectors
    first_panel = right.data + columns[0] // (per_panel * lanes) * right.panel_step
    vectors = [first_panel + v // per_panel * right.panel_step + v % per_panel * lanes for v in range(len(columns))]
    starts = [left.data + row * left.row_step for row in rows]
    sums = [[Variable(end.result.splat(0)) for _ in columns] for _ in rows]

    for k in span(depth):
        first_panel.prefetch((k + PREFETCH_DEPTH) * right.stride)
        right_row = [vector.load(k * right.stride, lanes) for vector in vectors]
        for start, row_sums in zip(starts, sums, strict=True):
            element = start[k * left.column_step].broadcast(lanes)
            for total, vector in zip(row_sums, right_row, strict=True):
                total.value = total.value.plus_product(element, vector)

    cells = [
        (row, column, total)
        for row, row_sums in zip(rows, sums, strict=True)
        for column, total in zip(columns, row_sums, strict=True)
    ]
    with when(end.addend.exists):
        for row, column, total in cells:
            total.value += end.addend.load(row, column)
    for finish in cases(end.finish, Finish):
        for row, column, total in cells:
            total.value = finished(finish, total.value, end.slopes.row(row) + column)
    for row, column, total in cells:
        end.result.store(row, column, total.value)


@kernel(shared=True)
def multiply_block(rows: Value, columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue) -> None:
    """`end.result` = epilogue(left @ right). A strip of `left` stays in L1 while the panels pass."""
    heights, lanes = sorted(TUNING.tiles), end.result.lanes
    top = Variable(0)
    for _ in loop_while(lambda: top.value < rows):
        # The lowest tile that covers what remains; but 4 + 4 keeps more sums in flight than 6 + 2.
        remaining = rows - top.value
        remaining = np.where((remaining == 7) | (remaining == 8), 4, remaining)
        choice = sum((remaining > height).astype(np.int64) for height in heights[:-1])
        for height in cases(choice, heights):
            # A tile that overhangs computes its last row twice, which needs no code for the edge.
            strip = [np.minimum(top.value + r, rows - 1) if r == height - 1 else top.value + r for r in range(height)]
            column = Variable(0)
            for width in TUNING.tiles[height]:
                for _ in loop_while(lambda: column.value + (width - 1) * lanes < columns):
                    _tile(strip, [column.value + v * lanes for v in range(width)], depth, left, right, end)
                    column.value += width * lanes
            top.value += height
