"""From deltas to new weights: the operations that compute or apply a gradient."""

import numpy as np

from ..plan.ops import Op
from .compilation import inner
from .job import Chunk, Job, Team
from .matrix import Matrix, Operands, Strided, corner, item_bytes, shift
from .product import NOTHING, PANEL_BYTES, as_panels, multiply
from .team import claim, share
from .tile import Epilogue, multiply_block
from .tuning import BLOCK_ROW_BYTES, DEPTH_BLOCK, GRADIENT_BYTES, PACKED_BYTES, PACKING_ROOM, TUNING
from .update import Gradient, Pace, update

TILE_ROWS = max(TUNING.tiles)


@inner
def _transpose(matrix: Matrix) -> Strided:
    return Strided(matrix.data, np.int64(1), matrix.stride)


@inner
def learn(job: Job, op: Op, chunk: Chunk, pace: Pace, team: Team, on: Operands) -> None:
    """Computes this member's rows of the gradient a block at a time, and applies each while it is in L1."""
    first, stop = share(team, op.depth, 2)
    size = item_bytes(team.spare)
    # A block's sums must be complete, so a deep product gives up width instead.
    deep = chunk.rows > DEPTH_BLOCK
    column_block = (PACKED_BYTES // chunk.rows & -PANEL_BYTES if deep else BLOCK_ROW_BYTES) // size
    block = Matrix(shift(team.spare, PACKING_ROOM // size), min(column_block, on.weights.stride))
    block_rows = stop - first
    if block_rows * block.stride * size > GRADIENT_BYTES:
        block_rows = GRADIENT_BYTES // (block.stride * size * TILE_ROWS) * TILE_ROWS

    end, gradient = Epilogue(block, on.none, np.int64(NOTHING), on.none), Gradient(block, on.none, op.shards)
    column = 0
    while column < op.columns:
        columns = min(column_block, op.columns - column)
        panels = as_panels(stop - first, columns, chunk.rows, corner(on.deltas, 0, column), False, team.spare)
        row = first
        while row < stop:
            rows = min(block_rows, stop - row)
            multiply_block(rows, columns, chunk.rows, _transpose(corner(on.source, 0, row)), panels, end)
            update(job, op, chunk, pace, row, rows, columns, gradient, corner(on.weights, row, column))
            row += rows
        column += columns


@inner
def shard_gradients(job: Job, op: Op, chunk: Chunk, team: Team, on: Operands) -> None:
    first, stop = share(team, job.shards, 1)
    for shard in range(first, stop):
        top = shard * job.shard_rows
        rows = max(0, min(job.shard_rows, chunk.rows - top))
        gradient = corner(on.target, 0, shard * op.shard_stride)
        end = Epilogue(gradient, gradient if chunk.offset else on.none, np.int64(NOTHING), on.none)
        left, right = _transpose(corner(on.source, top, 0)), corner(on.deltas, top, 0)
        multiply(op.depth, op.columns, rows, left, right, False, end, team.spare)


@inner
def apply_gradient(job: Job, op: Op, chunk: Chunk, pace: Pace, team: Team, on: Operands) -> None:
    first, stop = share(team, op.depth, 1)
    for shard in range(op.shards):
        claim(team, corner(on.deltas, first, shard * op.shard_stride), stop - first)
    gradient = Gradient(corner(on.deltas, first, 0), on.source, op.shards)
    update(job, op, chunk, pace, first, stop - first, op.columns, gradient, corner(on.weights, first, 0))
