"""A first layer whose input is an encoded table. `graph/encoding.py` has the idea."""

from typing import Any

import numpy as np

from ..graph.encoding import Encoding
from ..running_sums import between, emit_running_sums
from ..staging import Pointer, Value, Variable, cases, either, kernel, span, when
from .job import Chunk
from .matrix import Matrix, Operands, Strip, strips
from .schedule.instructions import Finish, Instruction
from .tile import Epilogue, finished
from .tuning import TABLE_BYTES


def packed_encoding(encoding: Encoding, dtype: np.dtype) -> np.ndarray:
    """The starts, and then each input's centre and factor."""
    scaling = np.column_stack([encoding.centre, encoding.factor]).astype(dtype)
    return np.concatenate([encoding.starts.view(np.uint8), scaling.ravel().view(np.uint8)])


class _Cell:
    """A cell's inputs, and its rows of the table."""

    def __init__(self, op: Instruction, number: Any, table: Matrix) -> None:
        starts = Pointer.at(op.encoding, np.int64)
        self.first = starts[number]
        self.size, self.is_ramp = starts[number + 1] - self.first, number < op.position
        self.table = Matrix(table.row(self.first + number), table.stride)
        self._scaling = Pointer((starts + (op.depth + 1)).llvm, table.dtype) + 2 * self.first

    def scaling(self, index: Any) -> tuple[Any, Any]:
        return self._scaling[2 * index], self._scaling[2 * index + 1]


@kernel(shared=True)
def running_sums(op: Instruction, first_cell: Value, stop_cell: Value, weights: Matrix, table: Matrix) -> None:
    for number in span(stop_cell, start=first_cell):
        cell = _Cell(op, number, table)
        for strip in strips(op.columns, table, 4, 2, 1):
            emit_running_sums(
                cell.size,
                cell.is_ramp,
                strip.zero,
                cell.scaling,
                lambda index: strip.load(weights, cell.first + index),
                lambda index, total: strip.store(cell.table, index, total),
            )


@kernel(shared=True)
def encoded_product(op: Instruction, rows: Value, positions: Matrix, table: Matrix, end: Epilogue) -> None:
    starts = Pointer.at(op.encoding, np.int64)
    for strip in strips(op.columns, table, 4, 2, 1):
        # All the rows go through a group of cells whose part of the table stays in the cache, then the next.
        group = np.maximum(1, op.depth * (TABLE_BYTES // (strip.zero.lanes * table.dtype.itemsize)) // starts[op.depth])
        for first in span(op.depth, group):
            stop = np.minimum(first + group, op.depth)
            for row in span(rows):
                total, middle = Variable(strip.zero), np.minimum(np.maximum(op.position, first), stop)
                with when(first > 0):
                    total.value = strip.load(end.result, row)
                for is_ramp, low, high in ((True, first, middle), (False, middle, stop)):
                    for cell in span(high, start=low):
                        whole = (position := positions.row(row)[cell]).astype(np.int64)
                        term = strip.load(table, below := starts[cell] + cell + whole)
                        if is_ramp:
                            term = between(term, strip.load(table, below + 1), position - whole.astype(table.dtype))
                        total.value += term
                with when(end.addend.exists & (stop == op.depth)):
                    total.value += strip.load(end.addend, 0)
                for finish in cases(np.where(stop == op.depth, end.finish, 0), Finish):
                    strip.store(end.result, row, finished(finish, total.value, end.slopes.row(row) + strip.column))


@kernel(shared=True)
def encoded_gradient(op: Instruction, chunk: Chunk, first_cell: Value, stop_cell: Value, on: Operands) -> None:
    """Scatters the deltas into each cell's rows of the table, which has been read, and sums those from the top down."""
    for strip in strips(op.columns, on.deltas, 4, 2, 1):
        total = Variable(strip.zero)
        for row in span(chunk.rows):
            total.value += strip.load(on.deltas, row)
        for number in span(stop_cell, start=first_cell):
            cell, above = _Cell(op, number, on.statistics), Variable(strip.zero)
            for index in span(cell.size + 1):
                strip.store(cell.table, index, strip.zero)
            for is_ramp in either(cell.is_ramp):
                for row in span(chunk.rows):
                    _scatter(cell, strip, on.source.row(row)[number], strip.load(on.deltas, row), is_ramp)
            for done in span(cell.size):
                index = cell.size - 1 - done
                above.value = np.where(cell.is_ramp, above.value, 0) + strip.load(cell.table, index + 1)
                centre, factor = cell.scaling(index)
                slope = Variable((above.value - centre * total.value) * factor)
                with when(chunk.offset != 0):
                    slope.value += strip.load(on.target, cell.first + index)
                strip.store(on.target, cell.first + index, slope.value)


def _scatter(cell: _Cell, strip: Strip, position: Any, delta: Any, is_ramp: bool) -> None:
    below = position.astype(np.int64)
    if not is_ramp:
        strip.store(cell.table, below, strip.load(cell.table, below) + delta)
        return
    below = np.minimum(below, cell.size - 1)  # the row after the cell's last may be another member's
    fraction = position - below.astype(delta.dtype)
    for row, share in ((below, 1 - fraction), (below + 1, fraction)):
        strip.store(cell.table, row, strip.load(cell.table, row).plus_product(share, delta))
