"""The compiled interpreter, which walks a program. It is the same code for every network."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import from_dtype, types
from numba.np.numpy_support import as_dtype

from ..memory import LINE_BYTES, record_dtype
from ..staging import Pointer, Value, kernel
from .compilation import exported, inner
from .dots import dots, dots_of_row
from .elementwise import activate, finish_rows, multiply_add, select
from .encoded import encoded_gradient, encoded_product, running_sums
from .functions import call
from .job import Chunk, Job, Team
from .learning import apply_gradient, learn, sum_gradients
from .losses import cross_entropy, elementwise_loss
from .matrix import Strided, corner, item_bytes, operands
from .normalization import (
    moments,
    norm_gradient,
    normalize,
    normalize_backward,
    standardize,
    standardize_backward,
    track,
)
from .pairs import pair_columns, pair_shared
from .product import multiply
from .schedule.instructions import Instruction, Opcode, Split
from .schedule.ticks import locate
from .softmax import softmax, softmax_backward
from .sparse import sparse_gradient, sparse_product
from .system import FLUSH_SUBNORMALS, float_mode, set_float_mode
from .tables import gather, scatter
from .team import barrier, share, turns_taken
from .tile import Epilogue, multiply_row
from .tuning import GROUP_COLUMNS
from .update import StepSizes, clipped, penalize, step_sizes, sum_squares

inner(locate)


@kernel(lambda job, position, like: from_dtype(record_dtype(Instruction, as_dtype(like.dtype))))
def _op_at(job: Job, position: Value, like: Pointer) -> Pointer:
    return Pointer.at(job.ops, np.uint8) + position * record_dtype(Instruction, like.dtype).itemsize


@kernel(types.int64)
def _bound(job: Job, sweep: Value) -> Value:
    return Pointer.at(job.bounds, np.int64)[sweep]


@inner
def column_groups(op: Instruction, chunk: Chunk, team: Team) -> int:
    """Into how many a team cuts a divisible product's columns, so that each member's block is nearly square."""
    groups = 1
    for count in range(2, min(team.size, op.columns // GROUP_COLUMNS) + 1):
        if team.size % count == 0 and op.columns * team.size > count * count * chunk.rows:
            groups = count
    return groups


@inner
def on_my_block(job: Job, op: Instruction, chunk: Chunk, team: Team, groups: int) -> None:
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
    if op.code == Opcode.DOTS:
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
def on_my_rows(job: Job, op: Instruction, chunk: Chunk, team: Team) -> None:
    code, rows, on = op.code, chunk.mine, operands(job, op, chunk.place, 0, team.spare)
    if code == Opcode.SPARSE_PRODUCT:
        sparse_product(job, op, chunk, on.weights, Epilogue(on.target, on.bias, op.finish, on.slopes))
    elif code == Opcode.ENCODED_PRODUCT:
        encoded_product(op, rows, on.source, on.statistics, Epilogue(on.target, on.bias, op.finish, on.slopes))
    elif code == Opcode.PAIR_SIGNALS:
        pair_columns(rows, op.columns, op.position, on.source, on.target, on.none)
    elif code == Opcode.GATHER_FEATURES:
        gather(job, job.features, chunk, op.columns, on.target)
    elif code == Opcode.GATHER_TARGETS:
        gather(job, job.targets, chunk, op.columns, on.target)
    elif code == Opcode.SCATTER:
        scatter(job, op, chunk, on.source)
    elif code == Opcode.SELECT:
        select(op, rows, on.target)
    elif code == Opcode.ACTIVATE:
        activate(job, op, chunk, on.source, on.target, on.slopes)
    elif code == Opcode.CALL:
        call(job, op, chunk, team.spare)
    elif code == Opcode.FINISH:
        finish_rows(op, rows, on.source, on.slopes, on.target)
    elif code == Opcode.ADD:
        multiply_add(rows, op.columns, on.source, on.none, on.deltas, on.target)
    elif code == Opcode.RESCALE:
        multiply_add(rows, op.columns, on.source, on.weights, on.bias, on.target)
    elif code == Opcode.STANDARDIZE:
        standardize(op, rows, on.source, on.slopes, on.target)
    elif code == Opcode.STANDARDIZE_BACKWARD:
        standardize_backward(rows, op.columns, on.source, on.slopes, on.deltas, on.target)
    elif code == Opcode.SOFTMAX:
        softmax(rows, op.columns, on.source, on.target)
    elif code == Opcode.SOFTMAX_BACKWARD:
        softmax_backward(rows, op.columns, on.source, on.deltas, on.target)
    elif code == Opcode.NORMALIZE:
        normalize(op, rows, on.source, on.statistics, on.weights, on.target)
    elif code == Opcode.NORMALIZE_BACKWARD:
        normalize_backward(op, chunk, on.source, on.statistics, on.weights, on.deltas, on.target)
    elif code == Opcode.LOSS:
        elementwise_loss(job, op, chunk, on.source, on.target, on.deltas)
    elif code == Opcode.CROSS_ENTROPY:
        cross_entropy(job, op, chunk, on.source, on.target, on.deltas)


@inner
def on_my_columns(job: Job, op: Instruction, chunk: Chunk, team: Team) -> None:
    first, stop = share(team, op.columns, LINE_BYTES // item_bytes(team.spare))
    on = operands(job, op, 0, first, team.spare)
    if op.code == Opcode.MOMENTS:
        moments(chunk, stop - first, on.source, on.statistics)
    elif op.code == Opcode.NORM_GRADIENT:
        norm_gradient(op, chunk, stop - first, on.source, on.statistics, on.deltas)
    elif op.code == Opcode.TRACK:
        track(op, stop - first, on.statistics, on.weights)


@inner
def on_my_weights(job: Job, op: Instruction, chunk: Chunk, sizes: StepSizes, team: Team) -> None:
    on = operands(job, op, 0, 0, team.spare)
    if op.code == Opcode.LEARN:
        return learn(job, op, chunk, sizes, team, on)
    if op.code == Opcode.GRADIENT:
        return sum_gradients(job, op, chunk, team, on)
    if op.code == Opcode.UPDATE:
        return apply_gradient(job, op, sizes, team, on)
    first, stop = share(team, op.depth, 1)
    if op.code == Opcode.SQUARES:
        sum_squares(op, sizes, first, stop, on)
    elif op.code == Opcode.PENALIZE:
        penalize(job, op, sizes, first, stop, on.weights)
    elif op.code in (Opcode.SPARSE_GRADIENT, Opcode.SPARSE_DESCENT):
        descends = op.code == Opcode.SPARSE_DESCENT
        sparse_gradient(job, op, chunk, sizes, first, stop, on.deltas, on.weights if descends else on.target)
    elif op.code == Opcode.RUNNING_SUMS:
        running_sums(op, first, stop, on.weights, on.statistics)
    elif op.code == Opcode.ENCODED_GRADIENT:
        encoded_gradient(op, chunk, first, stop, on)
    else:
        pair_shared(op, chunk, team, on)
    return None


@inner
def run_ops(job: Job, chunk: Chunk, team: Team, position: int, stop: int, turn: int) -> int:
    """Returns how many barriers this member has now passed, or -1 if the team was told to stop."""
    sizes = step_sizes(job, chunk, team.spare)
    while position < stop:
        op = _op_at(job, position, team.spare)
        waits = op.code == Opcode.BARRIER and team.size > 1
        if op.split == Split.BLOCKS:
            groups = column_groups(op, chunk, team) if op.divisible else 1
            waits = groups > 1
            if waits:  # it reads and writes other members' rows
                turn += 1
                if not barrier(job.flags, team.member, team.size, turn):
                    return -1
            on_my_block(job, op, chunk, team, groups)
        elif op.split == Split.ROWS:
            on_my_rows(job, op, chunk, team)
        elif op.split == Split.COLUMNS:
            on_my_columns(job, op, chunk, team)
        elif op.split == Split.WEIGHTS:
            on_my_weights(job, op, chunk, sizes, team)
        elif op.code == Opcode.CLIP:
            sizes = clipped(job, op.columns, operands(job, op, 0, 0, team.spare).source, sizes)
        if waits:
            turn += 1
            if not barrier(job.flags, team.member, team.size, turn):
                return -1
        position += 1
    return turn


@inner
def run_ticks(job: Job, team: Team, first_tick: int, stop_tick: int) -> None:
    # The first barrier holds a member until its team is awake. It passes at once if the member has been here.
    turn = max(1, turns_taken(job.flags, team.member)) if team.size > 1 else 0
    if team.size > 1 and not barrier(job.flags, team.member, team.size, turn):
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


class Interpreter(NamedTuple):
    address: int
    call: Callable[[int, int, int, int, int, int], None]  # it releases the GIL
    owner: object  # of the code


@functools.cache
def compiled_for(dtype: np.dtype) -> Interpreter:
    """`run` for networks of this dtype. The job and the spare are given by address."""
    job, spare = from_dtype(record_dtype(Job, dtype)), types.CPointer(from_dtype(dtype))
    compiled = exported(run, job, spare, *[types.int64] * 4)
    return Interpreter(compiled.address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(compiled.address), compiled)
