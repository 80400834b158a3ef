"""From deltas to new weights: the operations that compute or apply a gradient."""

import numpy as np

from ..memory import LINE_BYTES
from ..staging import Value, Variable, kernel, span, when
from .compilation import inner
from .job import Chunk, Job, Team
from .matrix import Matrix, Operands, Strided, corner, item_bytes, shift
from .product import NOTHING, PANEL_BYTES, as_panels, multiply, multiply_block
from .schedule.instructions import Instruction
from .team import claim, fetch, share
from .tile import Epilogue
from .tuning import BLOCK_ROW_BYTES, DEPTH_BLOCK, GRADIENT_BYTES, PACKED_BYTES, PACKING_ROOM, TUNING
from .update import Gradient, StepSizes, update

TILE_ROWS = max(TUNING.tiles)
PARTIAL_SUMS = 4


@inner
def _transpose(matrix: Matrix) -> Strided:
    return Strided(matrix.data, np.int64(1), matrix.stride)


@kernel(shared=True)
def _column_sums(rows: Value, columns: Value, source: Matrix, addend: Matrix, target: Matrix) -> None:
    """A bias's gradient. As a product with ones, each term would wait for the one before."""
    for column in source.vectors(columns):
        sums = [Variable(source.splat(0)) for _ in range(PARTIAL_SUMS)]
        for row in span(whole := rows & -PARTIAL_SUMS, PARTIAL_SUMS):
            for offset, total in enumerate(sums):
                total.value += source.load(row + offset, column)
        for row in span(rows, start=whole):
            sums[0].value += source.load(row, column)
        total = Variable((sums[0].value + sums[1].value) + (sums[2].value + sums[3].value))
        with when(addend.exists):
            total.value += addend.load(0, column)
        target.store(0, column, total.value)


@inner
def _my_block(op: Instruction, team: Team) -> tuple[int, int, int, int]:
    """This member's rows of a segment, and its columns. Penalties are tallied by row, so only a bias is cut across."""
    if op.depth == 1 and not op.group.decay:
        left, right = share(team, op.columns, LINE_BYTES // item_bytes(team.spare))
        return 0, 1, left, right
    top, bottom = share(team, op.depth + (op.bias.start != 0), 2 if op.depth > 2 * team.size else 1)
    return top, bottom, 0, op.columns


@inner
def _depth(op: Instruction, rows: int) -> int:
    return (rows + 1) >> 1 if op.paired else rows


@inner
def learn(job: Job, op: Instruction, chunk: Chunk, sizes: StepSizes, team: Team, on: Operands) -> None:
    """Computes this member's part of the gradient a block at a time, and applies each while it is in L1."""
    (first, stop, column, right), depth = _my_block(op, team), _depth(op, chunk.rows)
    size = item_bytes(team.spare)
    if op.group.decay:  # a bias comes after its weights, which have fetched the same deltas
        fetch(team, on.deltas, depth)
        claim(team, corner(on.weights, first, 0), stop - first)
    # A block's sums must be complete, so a deep product gives up width instead.
    column_block = (PACKED_BYTES // depth & -PANEL_BYTES if depth > DEPTH_BLOCK else BLOCK_ROW_BYTES) // size
    block = Matrix(shift(team.spare, PACKING_ROOM // size), min(column_block, on.weights.stride))
    block_rows = stop - first
    if block_rows * block.stride * size > GRADIENT_BYTES:
        block_rows = GRADIENT_BYTES // (block.stride * size * TILE_ROWS) * TILE_ROWS

    end, gradient = Epilogue(block, on.none, np.int64(NOTHING), on.none), Gradient(block, on.none, op.shards)
    while column < right:
        columns = min(column_block, right - column)
        panels = as_panels(stop - first, columns, depth, corner(on.deltas, 0, column), False, team.spare)
        row = first
        while row < stop:
            rows = min(block_rows, stop - row)
            weight_rows = min(rows, op.depth - row) if op.source.stride else 0  # any other is a bias
            if weight_rows:
                factor = _transpose(corner(on.source, 0, row))
                multiply_block(weight_rows, columns, depth, factor, panels, end, op.paired)
            if weight_rows < rows:
                _column_sums(depth, columns, corner(on.deltas, 0, column), on.none, corner(block, weight_rows, 0))
            update(job, op, sizes, row, rows, columns, gradient, corner(on.weights, row, column))
            row += rows
        column += columns


@inner
def sum_gradients(job: Job, op: Instruction, chunk: Chunk, team: Team, on: Operands) -> None:
    """Each of this member's shards into a copy of its own; or, if there is one copy, all rows into its part of that."""
    (top, bottom, left, right), first, stop, step, place = _my_block(op, team), 0, chunk.rows, chunk.rows, 0
    if op.shards > 1:
        top, bottom, left, right = 0, op.depth, 0, op.columns
        first, stop, step, place = chunk.first, chunk.stop, job.shard_rows, chunk.place
    for row in range(first, stop, step):
        depth, at = _depth(op, max(0, min(step, chunk.rows - row))), place + row - first
        gradient = corner(on.target, top, row // step * op.shard_stride + left)
        end = Epilogue(gradient, gradient if chunk.offset else on.none, np.int64(NOTHING), on.none)
        factors = _transpose(corner(on.source, at, top)), corner(on.deltas, at, left)
        if op.source.stride:
            multiply(bottom - top, right - left, depth, factors[0], factors[1], False, end, op.paired, team.spare)
        elif bottom > top:
            _column_sums(depth, right - left, factors[1], end.addend, gradient)


@inner
def apply_gradient(job: Job, op: Instruction, sizes: StepSizes, team: Team, on: Operands) -> None:
    first, stop = share(team, op.depth + (op.bias.start != 0), 1)
    if op.shards > 1:
        for shard in range(op.shards):
            fetch(team, corner(on.deltas, first, shard * op.shard_stride), stop - first)
    claim(team, corner(on.weights, first, 0), stop - first)
    gradient = Gradient(corner(on.deltas, first, 0), on.source, op.shards)
    update(job, op, sizes, first, stop - first, op.columns, gradient, corner(on.weights, first, 0))
