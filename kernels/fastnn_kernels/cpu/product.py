"""Matrix products: the blocks that keep a tile fed from the caches."""

from typing import Any

import numpy as np

from ..plan.layout import LINE_BYTES
from ..plan.ops import Finish
from ..staging import Pointer, Value, Variable, cases, kernel, span, when
from .compilation import inner
from .matrix import Matrix, Strided, corner, exists, item_bytes, shift
from .packing import pack, pack_transposed
from .tile import Epilogue, Panels, finished, multiply_block
from .tuning import BLOCK_ROW_BYTES, DEPTH_BLOCK, PACK_ABOVE_BYTES, PACK_ABOVE_ROWS, TUNING

PANEL_BYTES = TUNING.panel_vectors * TUNING.vector_bytes
NOTHING = int(Finish.NOTHING)
DOTS_AT_ONCE = 4


@inner
def as_panels(rows: int, columns: int, depth: int, right: Matrix, transposed: bool, spare: Pointer) -> Panels:
    """A block of the right operand for `rows` rows of the left, packed into `spare` if that pays."""
    width = PANEL_BYTES // item_bytes(spare)
    line = LINE_BYTES // item_bytes(spare)
    packed = Panels(spare, width, ((depth + line - 1) & -line) * width + line)
    if transposed:
        pack_transposed(depth, columns, right, packed)
    elif rows > PACK_ABOVE_ROWS and depth * right.stride * item_bytes(spare) > PACK_ABOVE_BYTES:
        pack(depth, columns, right, packed)
    else:
        return Panels(right.data, right.stride, width)
    return packed


@inner
def multiply(
    rows: int, columns: int, depth: int, left: Strided, right: Matrix, transposed: bool, end: Epilogue, spare: Pointer
) -> None:
    """`end.result` = epilogue(left @ right), or left @ right.T."""
    column_block = BLOCK_ROW_BYTES // item_bytes(spare)
    for column in range(0, columns, column_block):
        width = min(column_block, columns - column)
        result, slopes = corner(end.result, 0, column), corner(end.slopes, 0, column)
        addend = corner(end.addend, 0, column) if exists(end.addend) else end.addend
        for k in range(0, max(depth, 1), DEPTH_BLOCK):
            part = min(DEPTH_BLOCK, depth - k)
            block = corner(right, column, k) if transposed else corner(right, k, column)
            multiply_block(
                rows,
                width,
                part,
                Strided(shift(left.data, k * left.column_step), left.row_step, left.column_step),
                as_panels(rows, width, part, block, transposed, spare),
                Epilogue(result, addend, end.finish if k + part == depth else NOTHING, slopes),
            )
            addend = result


@kernel()
def dots(rows: Value, columns: Value, depth: Value, left: Matrix, right: Matrix, end: Epilogue) -> None:
    """`end.result` = epilogue(left @ right.T), with vectors along the depth.

    For a single row or a few columns, where a tile would transpose too much or waste its lanes.
    """

    def emit(pairs: list[tuple[Any, Any]]) -> None:
        sums = [Variable(left.splat(0)) for _ in pairs]
        for k in left.vectors(depth):
            for total, (row, column) in zip(sums, pairs, strict=True):
                total.value = total.value.plus_product(left.load(row, k), right.load(column, k))
        results = [Variable(total.value.reduce()) for total in sums]
        with when(end.addend.exists):
            for result, (row, column) in zip(results, pairs, strict=True):
                result.value += end.addend.row(row)[column]
        for finish in cases(end.finish, Finish):
            for result, (row, column) in zip(results, pairs, strict=True):
                end.result.store(row, column, finished(finish, result.value, end.slopes.row(row) + column))

    with when(rows >= columns):
        for row in span(rows, DOTS_AT_ONCE):
            for column in span(columns):
                emit([(np.minimum(row + r, rows - 1), column) for r in range(DOTS_AT_ONCE)])
    with when(rows < columns):
        for row in span(rows):
            for column in span(columns, DOTS_AT_ONCE):
                emit([(row, np.minimum(column + c, columns - 1)) for c in range(DOTS_AT_ONCE)])
