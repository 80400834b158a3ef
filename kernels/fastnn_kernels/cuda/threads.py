"""Which elements a thread takes, and how a block combines its threads' numbers."""

from typing import Any, NamedTuple

from numba import int32

from .primitives import barrier, device, load, steps, store
from .records import Block


class Region(NamedTuple):
    top: Any
    bottom: Any
    left: Any
    right: Any


class Seat(NamedTuple):
    """A thread's place in its instruction's geometry. Those beyond it have a `slice` above 0."""

    column: Any
    columns: Any
    row: Any
    rows: Any
    slice: Any


@device
def seat_of(thread: Any, geometry: Any) -> Seat:
    columns, rows = 1 << geometry.column_bits, 1 << geometry.row_bits
    line = thread >> geometry.column_bits
    column, row = thread & (columns - 1), line & (rows - 1)
    return Seat(int32(column), int32(columns), int32(row), int32(rows), int32(line >> geometry.row_bits))


@device
def my_rows(region: Region, seat: Seat) -> Any:
    return steps(region.top + seat.row, region.bottom if seat.slice == 0 else region.top, seat.rows)


@device
def my_columns(region: Region, seat: Seat) -> Any:
    return steps(region.left + seat.column, region.right, seat.columns)


@device
def _combined(block: Block, value: Any, first: Any, step: Any, count: Any, largest: bool) -> Any:
    """Every thread of the block must call this. The order is fixed, so the bits are too."""
    store(block.partials, block.thread, value)
    barrier()  # all values are written
    result = load(block.partials, first)
    for index in steps(1, count, 1):
        other = load(block.partials, first + index * step)
        result = (other if other > result else result) if largest else result + other
    barrier()  # all are read, before the next call overwrites them
    return result


@device
def row_maximum(block: Block, seat: Seat, value: Any) -> Any:
    return _combined(block, value, block.thread - seat.column, 1, seat.columns, True)


@device
def row_sum(block: Block, seat: Seat, value: Any) -> Any:
    return _combined(block, value, block.thread - seat.column, 1, seat.columns, False)


@device
def column_sum(block: Block, seat: Seat, value: Any) -> Any:
    return _combined(block, value, seat.column, seat.columns, seat.rows, False)
