"""Rows in and out of the user's arrays."""

from typing import Any

import numpy as np

from ..staging import Pointer, Variable, cases, either, kernel, span, when
from .job import ELEMENTS, TALLY_STRIDE, Chunk, Job, UserArray
from .matrix import Matrix, Ragged, whole_then_ragged
from .schedule.instructions import Instruction
from .tuning import PREFETCH_ROWS


def entry_at(job: Job, position: Any) -> Any:
    entry = Variable(position)
    with when(job.order != 0):
        entry.value = Pointer.at(job.order, np.int64)[position]
    return entry.value


def row_at(job: Job, position: Any) -> Any:
    entry = entry_at(job, position)
    return entry ^ (entry >> 63)


def tally(job: Job, index: Any, amount: Any) -> None:
    """Each row adds to a sum of its own, so the total does not depend on which thread had the row."""
    tallies = Pointer.at(job.tallies, np.float64)
    tallies[index * TALLY_STRIDE] += amount.astype(np.float64)


def _half_to_double(bits: Any) -> Any:
    """Finite float16 values from their bits, since few processors convert them."""
    wide = bits.astype(np.int64)
    magnitude = wide & 0x7FFF
    normal = ((magnitude << 42) + ((1023 - 15) << 52)).view(np.float64)
    value = np.where(magnitude < 0x400, magnitude.astype(np.int32).astype(np.float64) * 2.0**-24, normal)
    return np.where(wide > 0x7FFF, -value, value)


def _loaded(row: Pointer, column: Any, lanes: int, mask: Any) -> Any:
    return row.load(column, lanes) if mask is None else row.load_where(column, mask)


def _read(address: Any, element: np.dtype, lanes: int, swapped: Any, mask: Any = None) -> Any:
    bits = _loaded(Pointer.at(address, f"u{element.itemsize}"), 0, lanes, mask)
    if element.itemsize > 1:
        bits = np.where(swapped, bits.byteswap(), bits)
    return _half_to_double(bits) if element == np.float16 else bits.view(element)


def _scaling(table: UserArray, column: Any, lanes: int, mask: Any = None) -> tuple[Any, Any]:
    offset, factor = (_loaded(Pointer.at(at, np.float64), column, lanes, mask) for at in (table.offset, table.factor))
    return offset, factor


@kernel(shared=True)
def gather(job: Job, table: UserArray, chunk: Chunk, columns: Any, target: Matrix) -> None:
    """Scales in float64, so that a large offset does not swallow a column before it is narrowed."""
    address, row_bytes, column_bytes = table.address, table.row_bytes, table.column_bytes
    for element in cases(table.element, ELEMENTS):
        # The last vector overlaps the one before it. A row of floats that is shorter than a vector is masked.
        whole = np.where((column_bytes == element.itemsize) & (columns >= target.lanes), columns, 0)
        masks = element in (np.float32, np.float64)
        short = np.where((column_bytes == element.itemsize) & (columns > 2) & masks, columns - whole, 0)
        ways = [(target.lanes, 0, whole, None), (1, whole + short, columns, None)]
        ways += [(target.lanes, 0, short, target.real(0, columns))] * masks
        for scaled in either(table.factor != 0):
            for row in span(chunk.mine):
                start = address + row_at(job, chunk.position + row) * row_bytes
                later = np.minimum(chunk.position + row + PREFETCH_ROWS, job.rows - 1)
                ahead = Pointer.at(address + row_at(job, later) * row_bytes, np.uint8)
                ahead.prefetch(0)
                ahead.prefetch((columns - 1) * column_bytes)
                for lanes, first, stop, mask in ways:
                    for column in span(stop, lanes, start=first):
                        if lanes > 1 and mask is None:
                            column = np.minimum(column, columns - lanes)
                            ahead.prefetch(column * column_bytes)
                        x = _read(start + column * column_bytes, element, lanes, table.swapped != 0, mask)
                        if scaled:
                            offset, factor = _scaling(table, column, lanes, mask)
                            x = (x.astype(np.float64) - offset) * factor
                        target.store(row, column, x.astype(target.dtype))


@kernel()
def scatter(job: Job, op: Instruction, chunk: Chunk, source: Matrix) -> None:
    """Tallies a NaN if it meets one, which spares the caller a pass over the outputs."""
    table, columns = job.outputs, op.columns
    row_bytes, first_row = table.row_bytes, table.address + chunk.position * table.row_bytes
    spoilt = Variable(source.splat(0))
    for scaled in either(table.factor != 0):
        for row in span(chunk.mine):
            own = Pointer.at(first_row + row * row_bytes, np.float64 if scaled else source.dtype) + op.position
            for column, (part,) in whole_then_ragged(columns, source):
                x, mask = source.load(row, column), source.real(column, columns) if isinstance(part, Ragged) else None
                spoilt.value = np.where(x == x, spoilt.value, x)
                if scaled:
                    offset, factor = _scaling(table, column, source.lanes, mask)
                    x = x.astype(np.float64) / factor + offset
                own.store(column, x, 1) if mask is None else own.store_where(column, x, mask)
    tally(job, chunk.first, spoilt.value.reduce())
