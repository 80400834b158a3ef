"""Operations on a block's own rows, other than products. Those with a loss return this thread's part of it."""

import math
from typing import Any

from numba import int32, int64

from ..cpu.schedule.ticks import Tick
from . import arithmetic
from .primitives import device, get, integers, pointer, put, real, steps
from .product import finished
from .records import Block
from .threads import Region, Seat, my_columns, my_rows, row_maximum, row_sum

LOWEST = -math.inf


@device
def _table_row(job: Any, tick: Tick, row: Any) -> Any:
    entry = integers(job.order)[tick.position + row]
    return entry if entry >= 0 else ~entry


@device
def _weight(job: Any, op: Any, tick: Tick, row: Any) -> Any:
    weight, entry = op.output_weight, integers(job.order)[tick.position + row]
    if entry < 0:
        return real(int32(0), weight)
    return weight * pointer(job.row_weights, weight)[entry] if job.row_weights else weight


@device
def gather(address: Any, job: Any, op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> None:
    table = pointer(address, block.zero)
    for row in my_rows(region, seat):
        start = int64(_table_row(job, tick, row)) * op.columns
        for column in my_columns(region, seat):
            put(block.scratch, op.target, row, column, table[start + column])


@device
def scatter(job: Any, op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> None:
    outputs = pointer(job.outputs, block.zero)
    for row in my_rows(region, seat):
        for column in my_columns(region, seat):
            outputs[(tick.position + row) * op.columns + column] = get(block.scratch, op.source, row, column)


@device
def activate(job: Any, op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> None:
    scratch, step = block.scratch, job.first_step + tick.batch
    for row in my_rows(region, seat):
        for column in my_columns(region, seat):
            z = get(scratch, op.source, row, column)
            value, slope = arithmetic.activation(z, op, job.noise_key, step, tick.offset + row, column)
            put(scratch, op.target, row, column, value)
            if op.slopes.start:
                put(scratch, op.slopes, row, column, slope)


@device
def finish_in_place(op: Any, region: Region, seat: Seat, block: Block) -> None:
    for row in my_rows(region, seat):
        for column in my_columns(region, seat):
            value = finished(op, block, row, column, get(block.scratch, op.target, row, column))
            put(block.scratch, op.target, row, column, value)


@device
def elementwise_loss(job: Any, op: Any, tick: Tick, region: Region, seat: Seat, block: Block) -> Any:
    scratch, total = block.scratch, block.zero
    for row in my_rows(region, seat):
        weight = _weight(job, op, tick, row)
        for column in my_columns(region, seat):
            output, target = get(scratch, op.source, row, column), get(scratch, op.target, row, column)
            loss, slope = arithmetic.elementwise_loss(output, target, op)
            put(scratch, op.deltas, row, column, slope * (weight / real(tick.batch_rows, weight)))
            total += weight * loss
    return total * op.reported


# In what follows, every thread takes each turn of the outer loop, for the barriers in it. One that
# has no row gets no columns.


@device
def _columns_if(has_row: bool, region: Region, seat: Seat) -> Any:
    return steps(seat.column, region.right if has_row and seat.slice == 0 else 0, seat.columns)


@device
def softmax(job: Any, op: Any, tick: Tick, scores: bool, region: Region, seat: Seat, block: Block) -> Any:
    """Writes the probabilities to `target`; or, if it `scores`, the cross-entropy's slopes to `deltas`."""
    scratch, zero, loss = block.scratch, block.zero, block.zero
    powers = op.deltas if scores else op.target
    for top_row in steps(region.top, region.bottom, seat.rows):
        row = top_row + seat.row
        has_row, weight, label = row < region.bottom, zero, -1
        if scores and has_row:  # first, so that these slow loads overlap the rest
            table_row = _table_row(job, tick, row)
            weight, label = _weight(job, op, tick, row), integers(job.labels)[table_row] if job.labels else -1

        top, total = real(LOWEST, zero), zero
        for column in _columns_if(has_row, region, seat):
            z = get(scratch, op.source, row, column)
            top = z if z > top else top
        top = row_maximum(block, seat, top)
        for column in _columns_if(has_row, region, seat):
            power = arithmetic.exp_of_negative(get(scratch, op.source, row, column) - top)
            put(scratch, powers, row, column, power)
            total += power
        total = row_sum(block, seat, total)

        log_total, pull = arithmetic.log(total), weight / real(tick.batch_rows, zero)
        for column in _columns_if(has_row, region, seat):
            result = get(scratch, powers, row, column) / total
            if scores:
                target = get(scratch, op.target, row, column) if label < 0 else real(int32(column == label), zero)
                log_probability = get(scratch, op.source, row, column) - top - log_total
                share, slope = arithmetic.cross_entropy(log_probability, result, target)
                loss, result = loss + weight * share, slope * pull
            put(scratch, powers, row, column, result)
    return loss * op.reported


@device
def softmax_backward(op: Any, region: Region, seat: Seat, block: Block) -> None:
    scratch = block.scratch
    for top_row in steps(region.top, region.bottom, seat.rows):
        row, mean = top_row + seat.row, block.zero
        for column in _columns_if(row < region.bottom, region, seat):
            mean += get(scratch, op.source, row, column) * get(scratch, op.deltas, row, column)
        mean = row_sum(block, seat, mean)
        for column in _columns_if(row < region.bottom, region, seat):
            slope = get(scratch, op.source, row, column) * (get(scratch, op.deltas, row, column) - mean)
            put(scratch, op.target, row, column, slope)
