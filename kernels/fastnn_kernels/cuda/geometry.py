"""How a block's threads are arranged for each operation, and how a phase is cut into tasks."""

from collections.abc import Iterator

from ..cpu.schedule.instructions import Instruction, Opcode
from .records import TILE, Geometry, Task

EVERYTHING = 2**31 - 1
MAX_SLICES = 32
LEAST_SLICE_DEPTH = 4  # below this, adding the slices costs more than they save
MAX_COMBINED = 32  # threads whose numbers one thread adds up
LEAST_TASK_TILES = 16
PRODUCTS = (Opcode.PRODUCT, Opcode.GRADIENT, Opcode.LEARN)
ACROSS_COLUMNS = (Opcode.SOFTMAX, Opcode.SOFTMAX_BACKWARD, Opcode.CROSS_ENTROPY)
BY_COLUMN = (Opcode.MOMENTS, Opcode.NORM_GRADIENT, Opcode.TRACK)


def _bits(count: float) -> int:
    """Of the least power of two that is `count` or more."""
    return max(0, -int(-count // 1) - 1).bit_length()


def geometry(op: Instruction, rows: int, chunk_rows: int, threads: int, blocks: int) -> Geometry:
    """`rows` of the chunk are this block's, and `blocks` are free to share an operation on the weights."""
    most = _bits(threads)
    if op.code in PRODUCTS:
        height, depth = (rows, op.depth) if op.code == Opcode.PRODUCT else (op.depth, chunk_rows)
        across, down = _bits(op.columns / TILE), _bits(height / TILE)
        tiles = (
            most
            if op.code == Opcode.PRODUCT
            else min(most, _bits(max(LEAST_TASK_TILES, height * op.columns / TILE**2 / blocks)))
        )
        # As square as the shape allows, which loads the least.
        column_bits = min(across, tiles, max((tiles + 1) // 2, tiles - down))
        row_bits = min(down, tiles - column_bits)
        slices = min(threads >> (column_bits + row_bits), MAX_SLICES, max(1, depth // LEAST_SLICE_DEPTH))
        return Geometry(column_bits, row_bits, slices.bit_length() - 1)

    column_bits = min(most, _bits(op.columns))
    if op.code in ACROSS_COLUMNS:
        column_bits = min(column_bits, _bits(MAX_COMBINED), max(0, most - _bits(rows)))
    elif op.code in BY_COLUMN:
        column_bits = min(column_bits, max(0, most - _bits(MAX_COMBINED)) or 1)
        return Geometry(column_bits, min(most - column_bits, _bits(MAX_COMBINED)))
    return Geometry(column_bits, most - column_bits)


def tasks(index: int, op: Instruction, shape: Geometry, blocks: int) -> Iterator[Task]:
    """The regions of an operation on columns or on weights."""
    height, width = 1 << shape.row_bits, 1 << shape.column_bits
    if op.code in PRODUCTS:
        height, width = height * TILE, width * TILE
    elif op.code == Opcode.UPDATE:
        height *= max(1, op.depth * op.columns // (height * width * 2 * blocks))
    for top in range(0, 1 if op.code in BY_COLUMN else op.depth, height):
        for left in range(0, op.columns, width):
            yield Task(index, index + 1, top, top + height, left, left + width)
