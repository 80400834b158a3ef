"""Normalisation, forward and back: of columns, down one vector of them at a time; and of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formulas import normalization as formulas
from ..staging import Pointer, Value, Variable, kernel, span, stack_array, when
from .job import Chunk
from .matrix import Matrix
from .schedule.instructions import Instruction, NormRow, StatisticsRow

SUMS_AT_ONCE = 4


def _sum_rows(rows: Value, zero: Any, term: Callable[[Any], Any]) -> Any:
    """The sum of term(row), in several chains so that no addition waits for the last."""
    sums, whole = [Variable(zero) for _ in range(SUMS_AT_ONCE)], rows & -SUMS_AT_ONCE
    for row in span(whole, SUMS_AT_ONCE):
        for offset, total in enumerate(sums):
            total.value += term(row + offset)
    for row in span(rows, start=whole):
        sums[0].value += term(row)
    return sum(total.value for total in sums)


def _standardizer(op: Instruction, source: Matrix, statistics: Matrix, column: Any) -> tuple[Callable[[Any], Any], Any]:
    mean = statistics.load(StatisticsRow.MEAN, column)
    inverse = formulas.inverse_deviation(statistics.load(StatisticsRow.VARIANCE, column), op.settings[0])
    return lambda row: formulas.standardized(source.load(row, column), mean, inverse), inverse


def _batch_or_running(statistics: Matrix, weights: Matrix) -> Matrix:
    address = np.where(statistics.exists, statistics.data.address, weights.row(int(NormRow.MEAN)).address)
    return Matrix(Pointer.at(address, weights.dtype), weights.stride)


def _earlier(chunk: Chunk, statistics: Matrix, row: StatisticsRow, column: Any) -> Any:
    """What the batch's earlier chunks left in a row of the statistics."""
    return np.where(chunk.offset == 0, 0, statistics.load(row, column))


@kernel(shared=True)
def moments(chunk: Chunk, columns: Value, source: Matrix, statistics: Matrix) -> None:
    count, zero = chunk.rows.astype(source.dtype), source.splat(0)
    share = count / (chunk.offset + chunk.rows).astype(source.dtype)

    def take_in(column: Any) -> None:
        # Measured from the first row, so that a large offset costs no digits.
        origin = source.load(0, column)
        mean = origin + _sum_rows(chunk.rows, zero, lambda row: source.load(row, column) - origin) / count
        variance = _sum_rows(chunk.rows, zero, lambda row: _squared(source.load(row, column) - mean)) / count
        rows = (StatisticsRow.MEAN, StatisticsRow.VARIANCE)
        earlier_mean, earlier_variance = (_earlier(chunk, statistics, row, column) for row in rows)
        for row, value in zip(
            rows, formulas.merged(earlier_mean, earlier_variance, mean, variance, share), strict=True
        ):
            statistics.store(row, column, value)

    for column in source.vectors(columns):
        take_in(column)


def _squared(x: Any) -> Any:
    return x * x


@kernel(shared=True)
def normalize(
    op: Instruction, rows: Value, source: Matrix, statistics: Matrix, weights: Matrix, target: Matrix
) -> None:
    for column in source.vectors(op.columns):
        standard, _ = _standardizer(op, source, _batch_or_running(statistics, weights), column)
        gain, shift = weights.load(NormRow.GAIN, column), weights.load(NormRow.SHIFT, column)
        for row in span(rows):
            target.store(row, column, standard(row) * gain + shift)


@kernel(shared=True)
def norm_gradient(
    op: Instruction, chunk: Chunk, columns: Value, source: Matrix, statistics: Matrix, deltas: Matrix
) -> None:
    def take_in(column: Any) -> None:
        standard, _ = _standardizer(op, source, statistics, column)
        terms = {
            StatisticsRow.GAIN_GRADIENT: lambda row: deltas.load(row, column) * standard(row),
            StatisticsRow.SHIFT_GRADIENT: lambda row: deltas.load(row, column),
        }
        for place, term in terms.items():
            total = _sum_rows(chunk.rows, source.splat(0), term)
            statistics.store(place, column, _earlier(chunk, statistics, place, column) + total)

    for column in source.vectors(columns):
        take_in(column)


@kernel(shared=True)
def normalize_backward(
    op: Instruction, chunk: Chunk, source: Matrix, statistics: Matrix, weights: Matrix, deltas: Matrix, target: Matrix
) -> None:
    per_row = 1 / chunk.batch_rows.astype(source.dtype)
    for column in source.vectors(op.columns):
        standard, inverse = _standardizer(op, source, _batch_or_running(statistics, weights), column)
        gain = weights.load(NormRow.GAIN, column) * inverse
        mean_slope, mean_product = Variable(source.splat(0)), Variable(source.splat(0))
        with when(statistics.exists):  # running statistics do not depend on the rows
            mean_slope.value = statistics.load(StatisticsRow.SHIFT_GRADIENT, column) * per_row
            mean_product.value = statistics.load(StatisticsRow.GAIN_GRADIENT, column) * per_row
        for row in span(chunk.mine):
            slope = formulas.input_slope(
                deltas.load(row, column), standard(row), mean_slope.value, mean_product.value, gain
            )
            target.store(row, column, slope)


@kernel(shared=True)
def track(op: Instruction, columns: Value, statistics: Matrix, running: Matrix) -> None:
    rows, mass_row = (StatisticsRow.MEAN, StatisticsRow.VARIANCE), 2
    for column in running.vectors(columns):
        mass = running.load(mass_row, column)
        for row in rows:
            average, new_mass = formulas.tracked(
                running.load(row, column), statistics.load(row, column), mass, op.settings[0]
            )
            running.store(row, column, average)
        running.store(mass_row, column, np.where(running.real(column, columns), new_mass, 0))


def _row_means(matrix: Matrix, rows: Any, columns: Any, term: Callable[[Any, Any], Any]) -> Pointer:
    """The mean of term(row, column) along each of up to a vector's worth of rows, whose sums can then overlap."""
    means = stack_array(matrix.lanes, matrix.dtype)
    means[0] = matrix.splat(0)
    for row in span(rows):
        total = Variable(matrix.splat(0))
        for column, padded in matrix.masked_vectors(columns):
            total.value += padded(term(row, column))
        means[row] = total.value.reduce()
    means[0] = means.load(0, matrix.lanes) / columns.astype(matrix.dtype)
    return means


@kernel(shared=True)
def standardize(op: Instruction, rows: Value, source: Matrix, inverses: Matrix, target: Matrix) -> None:
    for top in span(rows, source.lanes):
        count, x = np.minimum(rows - top, source.lanes), Matrix(source.row(top), source.stride)
        means = _row_means(x, count, op.columns, x.load)
        spreads = _row_means(x, count, op.columns, lambda row, column: _squared(x.load(row, column) - means[row]))
        spreads[0] = formulas.inverse_deviation(spreads.load(0, x.lanes), op.settings[0])
        for row in span(count):
            mean, inverse = means[row], spreads[row]
            inverses.store(top + row, 0, inverse)
            for column, padded in x.masked_vectors(op.columns):
                target.store(top + row, column, padded(formulas.standardized(x.load(row, column), mean, inverse)))


@kernel(shared=True)
def standardize_backward(
    rows: Value, columns: Value, outputs: Matrix, inverses: Matrix, deltas: Matrix, target: Matrix
) -> None:
    for top in span(rows, outputs.lanes):
        count = np.minimum(rows - top, outputs.lanes)
        y, dy = (Matrix(matrix.row(top), matrix.stride) for matrix in (outputs, deltas))
        slopes = _row_means(y, count, columns, dy.load)
        products = _row_means(y, count, columns, lambda row, column: dy.load(row, column) * y.load(row, column))
        for row in span(count):
            terms = slopes[row], products[row], inverses.row(top + row)[0]
            for column, padded in y.masked_vectors(columns):
                slope = formulas.input_slope(dy.load(row, column), y.load(row, column), *terms)
                target.store(top + row, column, padded(slope))
