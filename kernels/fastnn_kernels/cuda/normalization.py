"""Batch normalisation, forward and back."""

from typing import Any

from ..cpu.schedule.instructions import NormRow, StatisticsRow
from ..cpu.schedule.ticks import Tick
from . import arithmetic
from .primitives import device, get, put, real, steps
from .records import Block
from .threads import Region, Seat, column_sum, my_columns, my_rows

MEAN, VARIANCE, GAIN_GRADIENT, SHIFT_GRADIENT = map(int, StatisticsRow)
GAIN, SHIFT, RUNNING_MEAN, RUNNING_VARIANCE = map(int, NormRow)
MASS = 2  # the row after the running mean and variance


@device
def _standardizer(op: Any, block: Block, training: bool, column: Any) -> tuple[Any, Any]:
    """The column's mean and inverse deviation: the batch's in training, and otherwise the running ones."""
    if training:
        mean, variance = (
            get(block.scratch, op.statistics, MEAN, column),
            get(block.scratch, op.statistics, VARIANCE, column),
        )
    else:
        mean, variance = (
            get(block.state, op.weights, RUNNING_MEAN, column),
            get(block.state, op.weights, RUNNING_VARIANCE, column),
        )
    return mean, arithmetic.inverse_deviation(variance, op.settings[0])


@device
def _earlier(op: Any, tick: Tick, block: Block, row: int, column: Any) -> Any:
    """What the batch's earlier chunks left in a row of the statistics."""
    return get(block.scratch, op.statistics, row, column) if tick.offset else block.zero


@device
def _rows_if(has_column: bool, tick: Tick, seat: Seat) -> Any:
    """Every thread must reach the barriers of a column's sum, so one without a column gets no rows."""
    return steps(seat.row, tick.rows if has_column and seat.slice == 0 else 0, seat.rows)


@device
def normalize(op: Any, tick: Tick, training: bool, backward: bool, region: Region, seat: Seat, block: Block) -> None:
    scratch, batch_rows = block.scratch, real(tick.batch_rows, block.zero)
    for column in my_columns(region, seat):
        mean, inverse = _standardizer(op, block, training, column)
        gain = get(block.state, op.weights, GAIN, column)
        for row in my_rows(region, seat):
            standard = arithmetic.standardized(get(scratch, op.source, row, column), mean, inverse)
            if backward:
                mean_slope = get(scratch, op.statistics, SHIFT_GRADIENT, column) / batch_rows
                mean_product = get(scratch, op.statistics, GAIN_GRADIENT, column) / batch_rows
                slope = get(scratch, op.deltas, row, column)
                result = arithmetic.input_slope(slope, standard, mean_slope, mean_product, gain * inverse)
            else:
                result = standard * gain + get(block.state, op.weights, SHIFT, column)
            put(scratch, op.target, row, column, result)


@device
def moments(op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> None:
    scratch, zero, count = block.scratch, block.zero, real(tick.rows, block.zero)
    for left in steps(region.left, region.right, seat.columns):
        column = left + seat.column
        has_column, total, squares = column < region.right, zero, zero
        # Measured from the first row, so that a large offset costs no digits.
        origin = get(scratch, op.source, 0, column) if has_column else zero
        for row in _rows_if(has_column, tick, seat):
            total += get(scratch, op.source, row, column) - origin
        mean = origin + column_sum(block, seat, total) / count
        for row in _rows_if(has_column, tick, seat):
            gap = get(scratch, op.source, row, column) - mean
            squares += gap * gap
        variance = column_sum(block, seat, squares) / count
        if has_column and block.thread == seat.column:
            earlier_mean, earlier_variance = (
                _earlier(op, tick, block, MEAN, column),
                _earlier(op, tick, block, VARIANCE, column),
            )
            share = count / real(tick.offset + tick.rows, zero)
            mean, variance = arithmetic.merged(earlier_mean, earlier_variance, mean, variance, share)
            put(scratch, op.statistics, MEAN, column, mean)
            put(scratch, op.statistics, VARIANCE, column, variance)


@device
def norm_gradient(op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> None:
    scratch = block.scratch
    for left in steps(region.left, region.right, seat.columns):
        column = left + seat.column
        has_column, by_gain, by_shift = column < region.right, block.zero, block.zero
        mean, inverse = _standardizer(op, block, True, min(column, region.right - 1))
        for row in _rows_if(has_column, tick, seat):
            slope = get(scratch, op.deltas, row, column)
            by_gain += slope * arithmetic.standardized(get(scratch, op.source, row, column), mean, inverse)
            by_shift += slope
        by_gain, by_shift = column_sum(block, seat, by_gain), column_sum(block, seat, by_shift)
        if has_column and block.thread == seat.column:
            put(
                scratch,
                op.statistics,
                GAIN_GRADIENT,
                column,
                by_gain + _earlier(op, tick, block, GAIN_GRADIENT, column),
            )
            put(
                scratch,
                op.statistics,
                SHIFT_GRADIENT,
                column,
                by_shift + _earlier(op, tick, block, SHIFT_GRADIENT, column),
            )


@device
def track(op: Any, region: Region, block: Block) -> None:
    for column in steps(region.left + block.thread, region.right, block.threads):
        mass = new_mass = get(block.state, op.weights, MASS, column)
        for row in range(2):
            running = get(block.state, op.weights, row, column)
            observed = get(block.scratch, op.statistics, MEAN + row, column)
            running, new_mass = arithmetic.tracked(running, observed, mass, op.settings[0])
            put(block.state, op.weights, row, column, running)
        put(block.state, op.weights, MASS, column, new_mass)
