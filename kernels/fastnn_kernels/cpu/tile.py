"""The register tile, and the loops that cover a block with tiles.

A tile holds height × width vectors of the result in registers. For each k it loads `width` vectors
of the right operand, and adds their products with one broadcast element of each of `height` rows
of the left. Each element is summed in order of k, so its bits do not depend on the tile's shape.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..formulas.activations import relu
from ..staging import Pointer, Value, Variable, cases, kernel, loop_while, span, when
from .matrix import Matrix, Ragged, Strided
from .schedule.instructions import Finish
from .system import plus_paired_products
from .tuning import HAS_BFLOAT16, PREFETCH_DEPTH, TUNING

Add = Callable[[Value, Value, Value], Value]  # of a sum and two factors


class Panels(NamedTuple):
    """The right operand, as panels of `TUNING.panel_vectors` vectors a row: packed, or where it lies."""

    data: Pointer
    stride: Any
    panel_step: Any

    def vectors(self, columns: list[Any], lanes: int) -> list[Pointer]:
        """Where these neighbouring vectors begin. If they outreach a panel, the first begins one."""
        width = TUNING.panel_vectors * lanes
        first = self.data + (columns[0] // width * self.panel_step + columns[0] % width)
        return [
            first + (offset // width * self.panel_step + offset % width)
            for offset in range(0, len(columns) * lanes, lanes)
        ]


class Epilogue(NamedTuple):
    """result = finish(sums + addend), where a null addend is left out."""

    result: Any  # a `Matrix`, or at the edge of a user's array a `Ragged`
    addend: Any
    finish: Any
    slopes: Matrix


def finished(finish: Finish, value: Any, slopes: Pointer) -> Any:
    if finish == Finish.RECTIFY:
        return relu(value)[0]
    if finish == Finish.MASK:
        return np.where(slopes.load(0, value.lanes) > 0, value, 0)
    return value * slopes.load(0, value.lanes) if finish == Finish.MULTIPLY else value


def _tile(
    rows: list[Any], columns: list[Any], depth: Value, left: Strided, right: Panels, end: Epilogue, add: Add
) -> None:
    lanes = end.result.lanes
    vectors = right.vectors(columns, lanes)
    edge = end.result.real(columns[0], end.result.columns) if isinstance(end.result, Ragged) else None
    starts = [left.data + row * left.row_step for row in rows]
    sums = [[Variable(end.result.splat(0)) for _ in columns] for _ in rows]

    for k in span(depth):
        vectors[0].prefetch((k + PREFETCH_DEPTH) * right.stride)
        right_row = [
            vector.load(k * right.stride, lanes) if edge is None else vector.load_where(k * right.stride, edge)
            for vector in vectors
        ]
        for start, row_sums in zip(starts, sums, strict=True):
            element = start[k * left.column_step].broadcast(lanes)
            for total, vector in zip(row_sums, right_row, strict=True):
                total.value = add(total.value, element, vector)

    cells = zip(itertools.product(rows, columns), itertools.chain(*sums), strict=True)
    finish_cells([(row, column, total) for (row, column), total in cells], end)


def finish_cells(cells: list[tuple[Any, Any, Variable]], end: Epilogue) -> None:
    """Each is a row, a column, and the sums from there on."""
    with when(end.addend.exists):
        for row, column, total in cells:
            total.value += end.addend.load(row, column)
    for finish in cases(end.finish, Finish):
        for row, column, total in cells:
            total.value = finished(finish, total.value, end.slopes.row(row) + column)
    for row, column, total in cells:
        end.result.store(row, column, total.value)


def _strip(
    rows: list[Any], columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue, add: Add
) -> None:
    """Some rows of the result, by the widest tiles that fit."""
    lanes, column = end.result.lanes, Variable(0)
    for width in (1,) if isinstance(end.result, Ragged) else TUNING.tiles[len(rows)]:
        for _ in loop_while(lambda: column.value + (width - 1) * lanes < columns):
            _tile(rows, [column.value + v * lanes for v in range(width)], depth, left, right, end, add)
            column.value += width * lanes


def _cover(rows: Value, columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue, add: Add) -> None:
    """A strip of `left` stays in L1 while the panels pass."""
    heights = sorted(TUNING.tiles)
    top = Variable(0)
    for _ in loop_while(lambda: top.value < rows):
        # The lowest tile that covers what remains; but 4 + 4 keeps more sums in flight than 6 + 2.
        remaining = rows - top.value
        remaining = np.where((remaining == 7) | (remaining == 8), 4, remaining)
        choice = sum((remaining > height).astype(np.int64) for height in heights[:-1])
        for height in cases(choice, heights):
            # A tile that overhangs computes its last row twice, which needs no code for the edge.
            strip = [np.minimum(top.value + r, rows - 1) if r == height - 1 else top.value + r for r in range(height)]
            _strip(strip, columns, depth, left, right, end, add)
            top.value += height


@kernel(shared=True)
def by_floats(rows: Value, columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue) -> None:
    """Into a `Ragged` result it takes only the edge, where a vector is masked."""
    _cover(rows, columns, depth, left, right, end, Value.plus_product)


@kernel(shared=True)
def by_pairs(rows: Value, columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue) -> None:
    if HAS_BFLOAT16 and end.result.dtype == np.float32:
        _cover(rows, columns, depth, left, right, end, plus_paired_products)


@kernel()
def multiply_row(columns: Value, depth: Value, left: Matrix, right: Matrix, end: Epilogue) -> None:
    """The same bits for one row, inlined and with no blocks, since a small layer's time would go on those."""
    panels = Panels(right.data, right.stride, TUNING.panel_vectors * left.lanes)
    _strip([0], columns, depth, Strided(left.data, 0, 1), panels, end, Value.plus_product)
