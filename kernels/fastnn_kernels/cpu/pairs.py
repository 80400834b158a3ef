"""Rounding factors to bfloat16, two to a lane. `schedule/pairing.py` has the scheme."""

import numpy as np

from ..staging import Value, either, kernel, span
from .compilation import inner
from .job import Chunk, Team
from .matrix import Matrix, Operands, corner
from .schedule.instructions import Instruction, Opcode
from .schedule.pairing import LINE
from .team import share

HALF_ULP = 0x8000  # of a bfloat16, in a float32's bits


@kernel(shared=True)
def _pair(rows: Value, columns: Value, first: Matrix, second: Matrix, target: Matrix) -> None:
    """A null `second` counts as zeros."""
    if target.dtype == np.float32:
        for both in either(second.exists):
            for row in span(rows):
                for column in target.vectors(columns):
                    low = (first.load(row, column).view(np.uint32) + HALF_ULP) >> 16
                    high = (second.load(row, column).view(np.uint32) + HALF_ULP) & 0xFFFF0000 if both else 0
                    target.store(row, column, (low | high).view(np.float32))


@inner
def pair_columns(rows: int, columns: int, half: int, source: Matrix, target: Matrix, none: Matrix) -> None:
    both = (columns - half + LINE - 1) & -LINE  # up to the end of the line, whose padding is zero
    _pair(rows, both, source, corner(source, 0, half), target)
    _pair(rows, half - both, corner(source, 0, both), none, corner(target, 0, both))


@inner
def pair_shared(op: Instruction, chunk: Chunk, team: Team, on: Operands) -> None:
    if op.transposed:
        first, stop = share(team, op.columns, 1)
        pair_columns(
            stop - first, op.depth, op.position, corner(on.weights, first, 0), corner(on.target, first, 0), on.none
        )
        return
    source, rows, half = on.weights, op.depth, op.position
    if op.code == Opcode.PAIR_ROWS:
        source, rows, half = on.source, chunk.rows, (chunk.rows + 1) >> 1
    first, stop = share(team, half, 1)
    both = max(first, min(stop, rows - half))
    _pair(
        both - first, op.columns, corner(source, first, 0), corner(source, half + first, 0), corner(on.target, first, 0)
    )
    _pair(stop - both, op.columns, corner(source, both, 0), on.none, corner(on.target, both, 0))
