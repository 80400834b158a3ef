"""A block's matrix product, with its epilogue.

Each thread sums a TILE × TILE tile over one slice of the depth, so that even a product with few rows
keeps every thread loading. The slices meet in shared memory, where the epilogue adds them in order.
"""

from typing import Any, NamedTuple

from ..cpu.schedule.instructions import Finish, Opcode
from ..cpu.schedule.ticks import Tick
from . import arithmetic
from .primitives import add_products, barrier, device, get, load, load_four, put, shift, steps, store_four
from .records import TILE, Block
from .threads import Region, Seat
from .update import Pace, update_weight, updater_of


class Factors(NamedTuple):
    """The left matrix is in the scratch and has any steps. The right one's rows are contiguous."""

    left: Any
    row_step: Any
    depth_step: Any
    right: Any
    right_stride: Any
    depth: Any


@device
def finished(op: Any, block: Block, row: Any, column: Any, value: Any) -> Any:
    if op.bias.start:
        value += get(block.state, op.bias, 0, column)
    if op.finish == Finish.RECTIFY:
        return arithmetic.relu(value)[0]
    if op.finish == Finish.MASK:
        return value if get(block.scratch, op.slopes, row, column) > block.zero else block.zero
    return value * get(block.scratch, op.slopes, row, column) if op.finish == Finish.MULTIPLY else value


@device
def _sum_tile(factors: Factors, right: Any, corner: Region, seat: Seat, slice_bits: Any, block: Block) -> None:
    """A tile's rows are `seat.rows` apart, which spreads a warp's loads over the banks."""
    # Past the last row it repeats that row, and past the last column it reads padding. Neither is used.
    last, row = corner.bottom - 1, corner.top + seat.row
    first, scratch, zero = factors.left + seat.slice * factors.depth_step, block.scratch, block.zero
    left0 = shift(scratch, first + min(row, last) * factors.row_step)
    left1 = shift(scratch, first + min(row + seat.rows, last) * factors.row_step)
    left2 = shift(scratch, first + min(row + 2 * seat.rows, last) * factors.row_step)
    left3 = shift(scratch, first + min(row + 3 * seat.rows, last) * factors.row_step)
    right = shift(right, factors.right + seat.slice * factors.right_stride + corner.left + TILE * seat.column)
    left_step, right_step = factors.depth_step << slice_bits, factors.right_stride << slice_bits
    sums0 = sums1 = sums2 = sums3 = (zero, zero, zero, zero)
    for _ in steps(0, (factors.depth - seat.slice + (1 << slice_bits) - 1) >> slice_bits, 1):
        across = load_four(right, 0)
        sums0 = add_products(sums0, load(left0, 0), across)
        sums1 = add_products(sums1, load(left1, 0), across)
        sums2 = add_products(sums2, load(left2, 0), across)
        sums3 = add_products(sums3, load(left3, 0), across)
        left0, left1, right = shift(left0, left_step), shift(left1, left_step), shift(right, right_step)
        left2, left3 = shift(left2, left_step), shift(left3, left_step)

    quarter = seat.rows * seat.columns * TILE
    place = seat.slice * TILE * quarter + (seat.row * seat.columns + seat.column) * TILE
    store_four(block.partials, place, sums0)
    store_four(block.partials, place + quarter, sums1)
    store_four(block.partials, place + 2 * quarter, sums2)
    store_four(block.partials, place + 3 * quarter, sums3)


@device
def multiply(
    job: Any,
    instruction: Any,
    tick: Tick,
    pace: Pace,
    factors: Factors,
    right: Any,
    region: Region,
    seat: Seat,
    block: Block,
) -> Any:
    """Gives `region` of the product to the instruction's epilogue. Returns this thread's part of the penalty."""
    op, slice_bits, width_bits = instruction.op, instruction.geometry.slice_bits, instruction.geometry.column_bits + 2
    height, width, code, penalty = TILE * seat.rows, TILE * seat.columns, op.code, block.zero
    slices = 1 << slice_bits
    for top in steps(region.top, region.bottom, height):
        for left in steps(region.left, region.right, width):
            if seat.slice < slices and top + seat.row < region.bottom and left + TILE * seat.column < region.right:
                _sum_tile(factors, right, Region(top, region.bottom, left, region.right), seat, slice_bits, block)
            barrier()  # every slice is written
            by = updater_of(job, instruction, tick, pace)  # only now, when the tile no longer needs the registers
            for place in steps(block.thread, min(height, region.bottom - top) * width, block.threads):
                row, column = top + (place >> width_bits), left + (place & (width - 1))
                if column < region.right:
                    value = load(block.partials, place)
                    for index in steps(1, slices, 1):
                        value += load(block.partials, index * height * width + place)
                    if code == Opcode.LEARN:
                        penalty += update_weight(by, block.state, row, column, value)
                    else:
                        value += (
                            get(block.scratch, op.target, row, column)
                            if code == Opcode.GRADIENT and tick.offset
                            else block.zero
                        )
                        put(block.scratch, op.target, row, column, finished(op, block, row, column, value))
            barrier()  # every slice is read, before the next tile overwrites it
    return penalty
