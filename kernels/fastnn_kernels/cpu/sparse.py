"""A first layer whose input is compressed sparse rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..formulas import updates
from ..memory import LINE_BYTES
from ..staging import Pointer, Value, Variable, cases, either, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix, strips
from .schedule.instructions import Finish, Instruction, Opcode
from .tables import row_at
from .tile import Epilogue, finished
from .tuning import PREFETCH_ROWS
from .update import StepSizes


def _entries(job: Job, position: Any, matrix: Matrix) -> Iterator[tuple[Any, Any, Any]]:
    """Loops over a row's entries: the input, its value, and an input that comes soon after."""
    starts, inputs = (
        Pointer.at(job.sparse.starts, np.int64) + row_at(job, position),
        Pointer.at(job.sparse.inputs, np.int32),
    )
    stop = starts[1]
    for entry in span(stop, start=starts[0]):
        soon = inputs[np.minimum(entry + PREFETCH_ROWS, stop - 1)]
        yield inputs[entry].astype(np.int64), Pointer.at(job.sparse.values, matrix.dtype)[entry], soon.astype(np.int64)


def _add_scaled(target: Matrix, target_row: Any, value: Any, source: Matrix, source_row: Any, columns: Any) -> None:
    for column in target.vectors(columns):
        target.store(
            target_row, column, target.load(target_row, column).plus_product(value, source.load(source_row, column))
        )


def _prefetch_row(matrix: Matrix, row: Any, columns: Any) -> None:
    for column in span(columns, LINE_BYTES // matrix.dtype.itemsize):
        matrix.row(row).prefetch(column)


@kernel(shared=True)
def sparse_product(job: Job, op: Instruction, chunk: Chunk, weights: Matrix, end: Epilogue) -> None:
    units, result = op.columns, end.result
    for row in span(chunk.mine):
        for strip in strips(units, result, 8, 4, 2, 1):
            total = Variable(strip.zero)
            with when(op.transposed == 0):
                for index, value, soon in _entries(job, chunk.position + row, weights):
                    for offset in range(0, strip.zero.lanes, LINE_BYTES // weights.dtype.itemsize):
                        weights.row(soon).prefetch(strip.column + offset)
                    total.value = total.value.plus_product(value, strip.load(weights, index))
            with when(end.addend.exists):
                total.value += strip.load(end.addend, 0)
            strip.store(result, row, total.value)
        with when(op.transposed != 0):
            for unit in span(units):
                total = Variable(result.row(row)[unit])
                for index, value, _ in _entries(job, chunk.position + row, weights):
                    total.value += value * weights.row(unit)[index]
                result.row(row)[unit] = total.value
        for finish in cases(end.finish, Finish):
            for column in result.vectors(units):
                result.store(row, column, finished(finish, result.load(row, column), end.slopes.row(row) + column))


@kernel(shared=True)
def sparse_gradient(
    job: Job,
    op: Instruction,
    chunk: Chunk,
    sizes: StepSizes,
    first: Value,
    stop: Value,
    deltas: Matrix,
    gradient: Matrix,
) -> None:
    """Adds the whole chunk to the gradient's rows from `first` to `stop`, which a batch's first chunk clears.

    For a descent those are the weights themselves, and what is added is SGD's change.
    """
    columns, descends = op.columns, op.code == int(Opcode.SPARSE_DESCENT)
    scale = np.where(descends, updates.sgd(sizes.rate * op.group.rate, 1)[0], 1)
    with when((chunk.offset == 0) & ~descends):
        for row in span(stop, start=first):
            for column in gradient.vectors(columns):
                gradient.store(row, column, gradient.splat(0))
    for transposed in either(op.transposed != 0):
        for row in span(chunk.rows):
            for index, value, soon in _entries(job, chunk.position - chunk.first + row, gradient):
                if transposed:
                    for unit in span(stop, start=first):
                        gradient.row(unit)[index] += scale * value * deltas.row(row)[unit]
                else:
                    with when((soon >= first) & (soon < stop)):
                        _prefetch_row(gradient, soon, columns)
                    with when((index >= first) & (index < stop)):
                        _add_scaled(gradient, index, scale * value, deltas, row, columns)
