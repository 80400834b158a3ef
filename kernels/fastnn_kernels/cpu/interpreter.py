"""The compiled loop that walks a program. It is the same code for every network."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import from_dtype, types
from numba.np.numpy_support import as_dtype

from ..plan.layout import LINE_BYTES
from ..plan.ops import Kind, Op, record_dtype
from ..plan.ticks import locate
from ..staging import Pointer, Value, kernel
from .compilation import exported, inner
from .dots import dots, dots_of_row
from .elementwise import activate, finish_in_place, select
from .job import Chunk, Job, Team
from .learning import apply_gradient, learn, sum_gradients
from .losses import cross_entropy, elementwise_loss
from .matrix import Strided, corner, item_bytes, operands
from .normalization import moments, norm_gradient, normalize, normalize_backward, track
from .pairs import pair_columns, pair_shared
from .product import multiply
from .softmax import softmax, softmax_backward
from .sparse import sparse_gradient, sparse_product
from .system import FLUSH_SUBNORMALS, float_mode, set_float_mode
from .tables import gather, scatter
from .team import barrier, share, turns_taken
from .tile import Epilogue, multiply_row
from .tuning import GROUP_COLUMNS
from .update import Pace, pace_of

inner(locate)


@kernel(lambda job, position, like: from_dtype(record_dtype(Op, as_dtype(like.dtype))))
def _op_at(job: Job, position: Value, like: Pointer) -> Pointer:
    return Pointer.at(job.ops, np.uint8) + position * record_dtype(Op, like.dtype).itemsize


@kernel(types.int64)
def _bound(job: Job, sweep: Value) -> Value:
    return Pointer.at(job.bounds, np.int64)[sweep]


@inner
def column_groups(op: Op, chunk: Chunk, team: Team) -> int:
    """Into how many a team cuts a divisible product's columns, so that each member's block is nearly square."""
    groups = 1
    for count in range(2, min(team.size, op.columns // GROUP_COLUMNS) + 1):
        if team.size % count == 0 and op.columns * team.size > count * count * chunk.rows:
            groups = count
    return groups


@inner
def on_my_block(job: Job, op: Op, chunk: Chunk, team: Team, groups: int) -> None:
    """A product. Each element is summed in one order whoever has it, so its cut may follow the team's size."""
    top, rows, left, columns = chunk.place, chunk.mine, 0, op.columns
    if groups > 1:
        top, bottom = share(Team(team.member // groups, team.size // groups, team.spare), chunk.rows, 2)
        left, right = share(Team(team.member % groups, groups, team.spare), op.columns, LINE_BYTES // 4)
        rows, columns = bottom - top, right - left
    on = operands(job, op, top, left, team.spare)
    source, end = corner(on.source, 0, -left), Epilogue(on.target, on.bias, op.finish, on.slopes)
    weights = corner(on.deltas, -top, 0) if op.paired else on.weights
    weights = corner(weights, left, -left) if op.transposed else weights
    if op.kind == Kind.DOTS:
        if rows == 1:
            dots_of_row(columns, op.depth, source, weights, end)
        else:
            dots(rows, columns, op.depth, source, weights, end)
    elif rows == 1 and not (op.transposed or op.paired):
        multiply_row(columns, op.depth, source, weights, end)
    elif rows:
        factor = Strided(source.data, source.stride, np.int64(1))
        multiply(rows, columns, op.depth, factor, weights, op.transposed != 0, end, op.paired, team.spare)


@inner
def on_my_rows(job: Job, op: Op, chunk: Chunk, team: Team) -> None:
    kind, rows, on = op.kind, chunk.mine, operands(job, op, chunk.place, 0, team.spare)
    if kind == Kind.SPARSE_PRODUCT:
        sparse_product(job, op, chunk, on.weights, Epilogue(on.target, on.bias, op.finish, on.slopes))
    elif kind == Kind.PAIR_SIGNALS:
        pair_columns(rows, op.columns, op.position, on.source, on.target, on.none)
    elif kind == Kind.GATHER_FEATURES:
        gather(job, job.features, chunk, op.columns, on.target)
    elif kind == Kind.GATHER_TARGETS:
        gather(job, job.targets, chunk, op.columns, on.target)
    elif kind == Kind.SCATTER:
        scatter(job, op, chunk, on.source)
    elif kind == Kind.SELECT:
        select(op, rows, on.target)
    elif kind == Kind.ACTIVATE:
        activate(job, op, chunk, on.source, on.target, on.slopes)
    elif kind == Kind.FINISH:
        finish_in_place(op, rows, on.target, on.slopes)
    elif kind == Kind.SOFTMAX:
        softmax(rows, op.columns, on.source, on.target)
    elif kind == Kind.SOFTMAX_BACKWARD:
        softmax_backward(rows, op.columns, on.source, on.deltas, on.target)
    elif kind == Kind.NORMALIZE:
        normalize(op, rows, on.source, on.statistics, on.weights, on.target)
    elif kind == Kind.NORMALIZE_BACKWARD:
        normalize_backward(op, chunk, on.source, on.statistics, on.weights, on.deltas, on.target)
    elif kind == Kind.LOSS:
        elementwise_loss(job, op, chunk, on.source, on.target, on.deltas)
    elif kind == Kind.CROSS_ENTROPY:
        cross_entropy(job, op, chunk, on.source, on.target, on.deltas)


@inner
def on_my_columns(job: Job, op: Op, chunk: Chunk, team: Team) -> None:
    first, stop = share(team, op.columns, LINE_BYTES // item_bytes(team.spare))
    on = operands(job, op, 0, first, team.spare)
    if op.kind == Kind.MOMENTS:
        moments(chunk, stop - first, on.source, on.statistics)
    elif op.kind == Kind.NORM_GRADIENT:
        norm_gradient(op, chunk, stop - first, on.source, on.statistics, on.deltas)
    elif op.kind == Kind.TRACK:
        track(op, stop - first, on.statistics, on.weights)


@inner
def on_my_weights(job: Job, op: Op, chunk: Chunk, pace: Pace, team: Team) -> None:
    on = operands(job, op, 0, 0, team.spare)
    if op.kind == Kind.LEARN:
        learn(job, op, chunk, pace, team, on)
    elif op.kind == Kind.GRADIENT:
        sum_gradients(job, op, chunk, team, on)
    elif op.kind == Kind.UPDATE:
        apply_gradient(job, op, pace, team, on)
    elif op.kind == Kind.SPARSE_GRADIENT:
        first, stop = share(team, op.depth, 1)
        sparse_gradient(job, op, chunk, first, stop, on.deltas, on.target)
    else:
        pair_shared(op, chunk, team, on)


@inner
def run_ops(job: Job, chunk: Chunk, team: Team, position: int, stop: int, turn: int) -> int:
    """Returns how many barriers this member has now passed, or -1 if the team was told to stop."""
    pace = pace_of(job, chunk, team.spare)
    while position < stop:
        op = _op_at(job, position, team.spare)
        waits = op.kind == Kind.BARRIER and team.size > 1
        if op.kind == Kind.PRODUCT or op.kind == Kind.DOTS:
            groups = column_groups(op, chunk, team) if op.divisible else 1
            waits = groups > 1
            if waits:  # it reads and writes other members' rows
                turn += 1
                if not barrier(job, team, turn):
                    return -1
            on_my_block(job, op, chunk, team, groups)
        elif op.kind < Kind.MOMENTS:
            on_my_rows(job, op, chunk, team)
        elif op.kind < Kind.GRADIENT:
            on_my_columns(job, op, chunk, team)
        elif op.kind < Kind.BARRIER:
            on_my_weights(job, op, chunk, pace, team)
        if waits:
            turn += 1
            if not barrier(job, team, turn):
                return -1
        position += 1
    return turn


@inner
def run_ticks(job: Job, team: Team, first_tick: int, stop_tick: int) -> None:
    # The first barrier holds a member until its team is awake. It passes at once if the member has been here.
    turn = max(1, turns_taken(job, team)) if team.size > 1 else 0
    if team.size > 1 and not barrier(job, team, turn):
        return
    first, stop = share(team, job.shards * job.shard_rows, job.shard_rows)
    for number in range(first_tick, stop_tick):
        tick, top = locate(job, job.sweeps, job.shards * job.shard_rows, number), first
        batch_rows = tick.batch_rows + job.other_rows
        while tick.rows > 0:  # each piece of this member's rows goes through the sweep in the same scratch
            bottom = min(stop, top + job.piece_rows)
            mine, step = max(0, min(bottom, tick.rows) - top), job.first_step + tick.batch
            chunk = Chunk(step, batch_rows, tick.offset, tick.rows, tick.position + top, top, bottom, mine, first)
            last_op = job.op_count if tick.closes and bottom == stop else _bound(job, tick.sweep + 1)
            turn = run_ops(job, chunk, team, _bound(job, tick.sweep), last_op, turn)
            if turn < 0:
                return
            if bottom == stop:
                break
            top = bottom


def run(job: Job, spare: Pointer, member: int, team_size: int, first_tick: int, stop_tick: int) -> None:
    """One member's part of some ticks. Each slice of a job may have a different team."""
    mode = float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    run_ticks(job, Team(member, team_size, spare), first_tick, stop_tick)
    set_float_mode(mode)


class Loop(NamedTuple):
    address: int
    call: Callable[[int, int, int, int, int, int], None]  # it releases the GIL
    owner: object  # of the code


@functools.cache
def loop(dtype: np.dtype) -> Loop:
    """`run` for networks of this dtype. The job and the spare are given by address."""
    job, spare = from_dtype(record_dtype(Job, dtype)), types.CPointer(from_dtype(dtype))
    compiled = exported(run, job, spare, *[types.int64] * 4)
    return Loop(compiled.address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(compiled.address), compiled)
