"""Batch normalisation, forward and back. Each pass walks down one vector of columns at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formulas import normalization as formulas
from ..plan.layout import NormRow
from ..plan.ops import Op, StatisticsRow
from ..staging import Pointer, Value, Variable, kernel, span, when
from .job import Chunk
from .matrix import Matrix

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


def _standardizer(op: Op, source: Matrix, statistics: Matrix, column: Any) -> tuple[Callable[[Any], Any], Any]:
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
def normalize(op: Op, rows: Value, source: Matrix, statistics: Matrix, weights: Matrix, target: Matrix) -> None:
    for column in source.vectors(op.columns):
        standard, _ = _standardizer(op, source, _batch_or_running(statistics, weights), column)
        gain, shift = weights.load(NormRow.GAIN, column), weights.load(NormRow.SHIFT, column)
        for row in span(rows):
            target.store(row, column, standard(row) * gain + shift)


@kernel(shared=True)
def norm_gradient(op: Op, chunk: Chunk, columns: Value, source: Matrix, statistics: Matrix, deltas: Matrix) -> None:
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
    op: Op, chunk: Chunk, source: Matrix, statistics: Matrix, weights: Matrix, deltas: Matrix, target: Matrix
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
def track(op: Op, columns: Value, statistics: Matrix, weights: Matrix) -> None:
    for column in weights.vectors(columns):
        mass = weights.load(NormRow.MASS, column)
        for running, observed in ((NormRow.MEAN, StatisticsRow.MEAN), (NormRow.VARIANCE, StatisticsRow.VARIANCE)):
            average, new_mass = formulas.tracked(
                weights.load(running, column), statistics.load(observed, column), mass, op.settings[0]
            )
            weights.store(running, column, average)
        weights.store(NormRow.MASS, column, np.where(weights.real(column, columns), new_mass, 0))
