"""Products that skip the zeros of their left operand.

The other terms are added in the tile's order, so the bits are the tile's, and either may take any block.
"""

from typing import Any

import numpy as np
from numba import types

from ..staging import Pointer, Value, Variable, constant, either, kernel, loop_while, span, stack_array, when
from .matrix import Strided, partial_load
from .tile import Epilogue, Panels, finish_cells
from .tuning import DEPTH_BLOCK, SAMPLED_VECTORS, SKIP_WORD_CYCLES, lanes_of

WORD = 64  # of depth, whose values that are not zero one integer marks
STRIP_VECTORS = 8  # of sums, which every processor's registers hold
MOST_DEPTH = 4 * DEPTH_BLOCK


def _kept(vector: Any) -> Any:
    return ~(vector == 0)  # as NaN is


@kernel(types.boolean)
def pays_to_skip(rows: Value, columns: Value, depth: Value, left: Strided) -> Any:
    """By a few vectors along the diagonal. A wrong guess costs only time."""
    lanes, by_row = lanes_of(left.data.dtype), left.column_step == 1
    vectors, pays = (columns + (lanes - 1)) // lanes, Variable(constant(False, bool))
    along, across, step = (
        np.where(by_row, *pair) for pair in ((depth, rows), (rows, depth), (left.row_step, left.column_step))
    )
    with when((vectors > 1) & (depth >= WORD // 2) & (depth <= MOST_DEPTH) & (along >= lanes)):
        count = Variable(0)
        for index in span(SAMPLED_VECTORS):
            place = across * index // SAMPLED_VECTORS * step + (along - lanes) * index // (SAMPLED_VECTORS - 1)
            count.value += _kept(left.data.load(place, lanes)).bits().bit_count()
        # In cycles. A term takes one for each vector, but no fewer than the latency of its sum.
        terms = depth * count.value // (SAMPLED_VECTORS * lanes)
        skipping = (depth + (WORD - 1)) // WORD * SKIP_WORD_CYCLES * (
            (vectors + (STRIP_VECTORS - 1)) // STRIP_VECTORS
        ) + terms * np.maximum(vectors, 4)
        pays.value = skipping < depth * vectors // 2
    return pays.value


def _mark_rows(marks: Pointer, count: Any, depth: Value, left: Strided) -> None:
    lanes = lanes_of(left.data.dtype)
    for row in span(count):
        for first in span(depth, WORD):
            word = Variable(0)
            for offset in span(np.minimum(depth - first, WORD), lanes):
                values = partial_load(left.data + row * left.row_step, first + offset, depth, lanes)
                word.value |= _kept(values).bits() << offset
            marks[first // WORD * lanes + row] = word.value


def _mark_columns(marks: Pointer, count: Any, depth: Value, left: Strided) -> None:
    """The same where `left` is a transpose, so that a vector runs across its rows."""
    lanes = lanes_of(left.data.dtype)
    for first in span(depth, WORD):
        words = Variable(constant(0, np.int64).broadcast(lanes))
        for offset in span(np.minimum(depth - first, WORD)):
            values = partial_load(left.data + (first + offset) * left.column_step, 0, count, lanes)
            words.value = np.where(_kept(values), words.value | (1 << offset), words.value)
        marks[first // WORD * lanes] = words.value


@kernel(shared=True)
def multiply_skipping(rows: Value, columns: Value, depth: Value, left: Strided, right: Panels, end: Epilogue) -> None:
    lanes = end.result.lanes
    marks = stack_array(MOST_DEPTH // WORD * lanes, np.int64)
    for top in span(rows, lanes):
        count, group = np.minimum(rows - top, lanes), left._replace(data=left.data + top * left.row_step)
        for by_row in either(left.column_step == 1):
            (_mark_rows if by_row else _mark_columns)(marks, count, depth, group)
        column = Variable(0)
        for width in range(STRIP_VECTORS, 0, -1):
            for _ in loop_while(lambda: column.value + (width - 1) * lanes < columns):
                places = [column.value + vector * lanes for vector in range(width)]
                vectors = right.vectors(places, lanes)
                for row in span(count):
                    sums = [Variable(end.result.splat(0)) for _ in places]
                    for first in span(depth, WORD):
                        word = Variable(marks[first // WORD * lanes + row])
                        for _ in loop_while(lambda: word.value != 0):
                            k, word.value = first + word.value.trailing_zeros(), word.value & (word.value - 1)
                            element = group.data[row * left.row_step + k * left.column_step].broadcast(lanes)
                            for total, vector in zip(sums, vectors, strict=True):
                                total.value = total.value.plus_product(element, vector.load(k * right.stride, lanes))
                    finish_cells([(top + row, place, total) for place, total in zip(places, sums, strict=True)], end)
                column.value += width * lanes
