"""A block's matrix product, with its epilogue.

Each thread sums a TILE × TILE tile over one slice of the depth, so that even a product with few rows
keeps every thread loading. The slices meet in shared memory, where the epilogue adds them in order.
"""

from typing import Any, NamedTuple

from numba import int32

from ..plan.ops import Finish, Kind
from . import arithmetic
from .primitives import add_products, barrier, device, load, load_four, store_four
from .records import TILE, Block
from .threads import Region, Seat, get, put, steps
from .update import Updater, update_weight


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
def _sum_tile(factors: Factors, right: Any, corner: Region, seat: Seat, slices: Any, block: Block) -> None:
    """A tile's rows are `seat.rows` apart, which spreads a warp's loads over the banks."""
    # Past the last row it repeats that row, and past the last column it reads padding. Neither is used.
    last, row = corner.bottom - 1, corner.top + seat.row
    left0 = int32(factors.left + min(row, last) * factors.row_step)
    left1 = int32(factors.left + min(row + seat.rows, last) * factors.row_step)
    left2 = int32(factors.left + min(row + 2 * seat.rows, last) * factors.row_step)
    left3 = int32(factors.left + min(row + 3 * seat.rows, last) * factors.row_step)
    column, scratch, zero = factors.right + corner.left + TILE * seat.column, block.scratch, block.zero
    sums0 = sums1 = sums2 = sums3 = (zero, zero, zero, zero)
    for k in steps(seat.slice, factors.depth, slices):
        across, down = load_four(right, column + k * factors.right_stride), k * factors.depth_step
        sums0 = add_products(sums0, load(scratch, left0 + down), across)
        sums1 = add_products(sums1, load(scratch, left1 + down), across)
        sums2 = add_products(sums2, load(scratch, left2 + down), across)
        sums3 = add_products(sums3, load(scratch, left3 + down), across)

    quarter = seat.rows * seat.columns * TILE
    place = seat.slice * TILE * quarter + (seat.row * seat.columns + seat.column) * TILE
    store_four(block.partials, place, sums0)
    store_four(block.partials, place + quarter, sums1)
    store_four(block.partials, place + 2 * quarter, sums2)
    store_four(block.partials, place + 3 * quarter, sums3)


@device
def multiply(
    instruction: Any,
    factors: Factors,
    right: Any,
    accumulates: bool,
    by: Updater,
    region: Region,
    seat: Seat,
    block: Block,
) -> Any:
    """Gives `region` of the product to the instruction's epilogue. Returns this thread's part of the penalty."""
    op, slices, width_bits = instruction.op, instruction.geometry.slices, instruction.geometry.column_bits + 2
    height, width, kind, penalty = TILE * seat.rows, TILE * seat.columns, op.kind, block.zero
    for top in steps(region.top, region.bottom, height):
        for left in steps(region.left, region.right, width):
            if seat.slice < slices and top + seat.row < region.bottom and left + TILE * seat.column < region.right:
                _sum_tile(factors, right, Region(top, region.bottom, left, region.right), seat, slices, block)
            barrier()  # every slice is written
            for place in steps(block.thread, min(height, region.bottom - top) * width, block.threads):
                row, column = top + (place >> width_bits), left + (place & (width - 1))
                if column < region.right:
                    value = load(block.partials, place)
                    for index in steps(1, slices, 1):
                        value += load(block.partials, index * height * width + place)
                    if kind == Kind.LEARN:
                        penalty += update_weight(by, block.state, row, column, value)
                    else:
                        value += get(block.scratch, op.target, row, column) if accumulates else block.zero
                        put(block.scratch, op.target, row, column, finished(op, block, row, column, value))
            barrier()  # every slice is read, before the next tile overwrites it
    return penalty
