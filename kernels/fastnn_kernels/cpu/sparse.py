"""A first layer whose input is compressed sparse rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..memory import LINE_BYTES
from ..staging import Pointer, Value, cases, either, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix
from .schedule.instructions import Finish, Instruction
from .tables import row_at
from .tile import Epilogue, finished
from .tuning import PREFETCH_ROWS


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
        for biased in either(end.addend.exists):
            for column in result.vectors(units):
                result.store(row, column, end.addend.load(0, column) if biased else result.splat(0))
        for transposed in either(op.transposed != 0):
            for index, value, soon in _entries(job, chunk.position + row, weights):
                if transposed:
                    for unit in span(units):
                        result.row(row)[unit] += value * weights.row(unit)[index]
                else:
                    _prefetch_row(weights, soon, units)
                    _add_scaled(result, row, value, weights, index, units)
        for finish in cases(end.finish, Finish):
            for column in result.vectors(units):
                result.store(row, column, finished(finish, result.load(row, column), end.slopes.row(row) + column))


@kernel(shared=True)
def sparse_gradient(
    job: Job, op: Instruction, chunk: Chunk, first: Value, stop: Value, deltas: Matrix, gradient: Matrix
) -> None:
    """Adds the whole chunk to the gradient's rows from `first` to `stop`, which a batch's first chunk clears."""
    columns = op.columns
    with when(chunk.offset == 0):
        for row in span(stop, start=first):
            for column in gradient.vectors(columns):
                gradient.store(row, column, gradient.splat(0))
    for transposed in either(op.transposed != 0):
        for row in span(chunk.rows):
            for index, value, soon in _entries(job, chunk.position - chunk.first + row, gradient):
                if transposed:
                    for unit in span(stop, start=first):
                        gradient.row(unit)[index] += value * deltas.row(row)[unit]
                else:
                    with when((soon >= first) & (soon < stop)):
                        _prefetch_row(gradient, soon, columns)
                    with when((index >= first) & (index < stop)):
                        _add_scaled(gradient, index, value, deltas, row, columns)
