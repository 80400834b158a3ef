"""A first layer whose input is an encoded table. `graph/encoding.py` has the idea."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..graph.encoding import Encoding
from ..staging import Pointer, Value, Variable, cases, either, kernel, loop_while, span, when
from .job import Chunk
from .matrix import Matrix, Operands
from .schedule.instructions import Finish, Instruction
from .tile import Epilogue, finished

STRIP_VECTORS = (8, 4, 2, 1)


def packed_encoding(encoding: Encoding, dtype: np.dtype) -> np.ndarray:
    """The starts, and then each input's centre and factor."""
    scaling = np.column_stack([encoding.centre, encoding.factor]).astype(dtype)
    return np.concatenate([encoding.starts.view(np.uint8), scaling.ravel().view(np.uint8)])


class _Block(NamedTuple):
    """A cell's inputs, and its rows of the table."""

    first: Any
    size: Any
    scaling: Pointer
    table: Matrix

    def centre(self, index: Any) -> Any:
        return self.scaling[2 * index]

    def factor(self, index: Any) -> Any:
        return self.scaling[2 * index + 1]


def _block(op: Instruction, cell: Any, table: Matrix) -> _Block:
    starts = Pointer.at(op.encoding, np.int64)
    first, scaling = starts[cell], Pointer((starts + (op.depth + 1)).llvm, table.dtype)
    return _Block(first, starts[cell + 1] - first, scaling + 2 * first, Matrix(table.row(first + cell), table.stride))


def _strips(columns: Any, lanes: int, widths: tuple[int, ...] = STRIP_VECTORS) -> Iterator[list[Any]]:
    """Loops over a row by the widest runs of vectors that fit, and gives each one's columns."""
    column = Variable(0)
    for width in widths:
        for _ in loop_while(lambda: column.value + (width - 1) * lanes < columns):
            yield [column.value + vector * lanes for vector in range(width)]
            column.value += width * lanes


@kernel(shared=True)
def running_sums(op: Instruction, first_cell: Value, stop_cell: Value, weights: Matrix, table: Matrix) -> None:
    for cell in span(stop_cell, start=first_cell):
        block, is_ramp = _block(op, cell, table), cell < op.position
        for strip in _strips(op.columns, table.lanes, (4, 1)):
            origins = [Variable(table.splat(0)) for _ in strip]
            for index in span(block.size):
                share = -block.centre(index) * block.factor(index)
                for column, origin in zip(strip, origins, strict=True):
                    origin.value = origin.value.plus_product(share, weights.load(block.first + index, column))
            for column, origin in zip(strip, origins, strict=True):
                block.table.store(0, column, origin.value)
            for index in span(block.size):
                factor = block.factor(index)
                for column, origin in zip(strip, origins, strict=True):
                    total = origin.value.plus_product(factor, weights.load(block.first + index, column))
                    block.table.store(index + 1, column, total)
                    origin.value = np.where(is_ramp, total, origin.value)


@kernel(shared=True)
def encoded_product(op: Instruction, rows: Value, positions: Matrix, table: Matrix, end: Epilogue) -> None:
    starts = Pointer.at(op.encoding, np.int64)
    for strip in _strips(op.columns, table.lanes):
        for row in span(rows):
            sums = [Variable(table.splat(0)) for _ in strip]
            for is_ramp, first, stop in ((True, 0, op.position), (False, op.position, op.depth)):
                for cell in span(stop, start=first):
                    position = positions.row(row)[cell]
                    whole = position.astype(np.int64)
                    below, fraction = starts[cell] + cell + whole, position - whole.astype(table.dtype)
                    for column, total in zip(strip, sums, strict=True):
                        term = table.load(below, column)
                        if is_ramp:
                            term = (term * (1 - fraction)).plus_product(fraction, table.load(below + 1, column))
                        total.value += term
            for biased in either(end.addend.exists):
                for column, total in zip(strip, sums, strict=True) if biased else ():
                    total.value += end.addend.load(0, column)
            for finish in cases(end.finish, Finish):
                for column, total in zip(strip, sums, strict=True):
                    end.result.store(row, column, finished(finish, total.value, end.slopes.row(row) + column))


@kernel(shared=True)
def encoded_gradient(op: Instruction, chunk: Chunk, first_cell: Value, stop_cell: Value, on: Operands) -> None:
    """Scatters the deltas into each cell's rows of the table, which has been read, and sums those the other way."""
    deltas, gradient = on.deltas, on.target
    for strip in _strips(op.columns, deltas.lanes, (4, 2, 1)):
        totals = [Variable(deltas.splat(0)) for _ in strip]
        for row in span(chunk.rows):
            for column, total in zip(strip, totals, strict=True):
                total.value += deltas.load(row, column)
        for cell in span(stop_cell, start=first_cell):
            block = _block(op, cell, on.statistics)
            for index in span(block.size + 1):
                for column in strip:
                    block.table.store(index, column, deltas.splat(0))
            for is_ramp in either(cell < op.position):
                for row in span(chunk.rows):
                    _scatter(block, on.source.row(row)[cell], is_ramp, strip, [deltas.load(row, at) for at in strip])
                above = [Variable(deltas.splat(0)) for _ in strip]
                for done in span(block.size):
                    index = block.size - 1 - done
                    centre, factor, target = block.centre(index), block.factor(index), block.first + index
                    for column, own, total in zip(strip, above, totals, strict=True):
                        scattered = block.table.load(index + 1, column)
                        own.value = own.value + scattered if is_ramp else scattered
                        slope = Variable((own.value - centre * total.value) * factor)
                        with when(chunk.offset != 0):
                            slope.value += gradient.load(target, column)
                        gradient.store(target, column, slope.value)


def _scatter(block: _Block, position: Any, is_ramp: bool, strip: list[Any], deltas: list[Any]) -> None:
    below, shares = position.astype(np.int64), [None]
    if is_ramp:
        below = np.minimum(below, block.size - 1)  # the row after the block is another member's
        fraction = position - below.astype(block.table.dtype)
        shares = [1 - fraction, fraction]
    for offset, share in enumerate(shares):
        for column, delta in zip(strip, deltas, strict=True):
            old = block.table.load(below + offset, column)
            block.table.store(below + offset, column, old.plus_product(share, delta) if is_ramp else old + delta)
