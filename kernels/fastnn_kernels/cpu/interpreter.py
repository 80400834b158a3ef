"""The compiled loop that walks a program. It is the same code for every network."""

import numpy as np

from ..plan.layout import LINE_BYTES
from ..plan.ops import Kind, Op
from ..plan.ticks import locate
from .compilation import entry, inner
from .elementwise import activate, finish_in_place
from .job import Chunk, Job, Team
from .learning import apply_gradient, learn, shard_gradients
from .losses import cross_entropy, elementwise_loss
from .matrix import Strided, first_element, item_bytes, operands
from .normalization import moments, norm_gradient, normalize, normalize_backward, track
from .product import dots, multiply
from .softmax import softmax, softmax_backward
from .sparse import sparse_gradient, sparse_product
from .system import FLUSH_SUBNORMALS, float_mode, set_float_mode
from .tables import gather, scatter
from .team import barrier, share, turns_taken
from .tile import Epilogue
from .update import Pace, debiasing, learning_rate

inner(locate)


@inner
def on_my_rows(job: Job, op: Op, chunk: Chunk, team: Team) -> None:
    kind, rows, on = op.kind, chunk.mine, operands(op, chunk.first, 0, team.spare)
    end = Epilogue(on.target, on.bias, op.finish, on.slopes)
    if kind == Kind.PRODUCT:
        left = Strided(on.source.data, on.source.stride, np.int64(1))
        multiply(rows, op.columns, op.depth, left, on.weights, op.transposed != 0, end, team.spare)
    elif kind == Kind.DOTS:
        dots(rows, op.columns, op.depth, on.source, on.weights, end)
    elif kind == Kind.SPARSE_PRODUCT:
        sparse_product(job, op, chunk, on.weights, end)
    elif kind == Kind.GATHER_FEATURES:
        gather(job, job.features, chunk, op.columns, on.target)
    elif kind == Kind.GATHER_TARGETS:
        gather(job, job.targets, chunk, op.columns, on.target)
    elif kind == Kind.SCATTER:
        scatter(job, chunk, op.columns, on.source)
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
def on_my_columns(op: Op, chunk: Chunk, team: Team) -> None:
    first, stop = share(team, op.columns, LINE_BYTES // item_bytes(team.spare))
    on = operands(op, 0, first, team.spare)
    if op.kind == Kind.MOMENTS:
        moments(chunk, stop - first, on.source, on.statistics)
    elif op.kind == Kind.NORM_GRADIENT:
        norm_gradient(op, chunk, stop - first, on.source, on.statistics, on.deltas)
    elif op.kind == Kind.TRACK:
        track(op, stop - first, on.statistics, on.weights)


@inner
def on_my_weights(job: Job, op: Op, chunk: Chunk, pace: Pace, team: Team) -> None:
    on = operands(op, 0, 0, team.spare)
    if op.kind == Kind.LEARN:
        learn(job, op, chunk, pace, team, on)
    elif op.kind == Kind.GRADIENT:
        shard_gradients(job, op, chunk, team, on)
    elif op.kind == Kind.UPDATE:
        apply_gradient(job, op, chunk, pace, team, on)
    elif op.kind == Kind.SPARSE_GRADIENT:
        first, stop = share(team, op.depth, 1)
        sparse_gradient(job, op, chunk, first, stop, on.deltas, on.target)


@inner
def run_ticks(job: Job, ops: np.ndarray, bounds: np.ndarray, team: Team, first_tick: int, stop_tick: int) -> None:
    # The first barrier holds a member until its team is awake. It passes at once if the member has been here.
    sweeps, turn = len(bounds) - 1, max(1, turns_taken(job, team))
    if team.size > 1 and not barrier(job, team, turn):
        return
    first, stop = share(team, job.shards * job.shard_rows, job.shard_rows)
    for number in range(first_tick, stop_tick):
        tick = locate(job, sweeps, job.shards * job.shard_rows, number)
        if tick.rows <= 0:
            continue
        mine = max(0, min(stop, tick.rows) - first)
        chunk = Chunk(
            job.first_step + tick.batch, tick.batch_rows, tick.offset, tick.rows, tick.position + first, first, mine
        )
        pace = Pace(learning_rate(job, chunk, team.spare), debiasing(job, chunk, team.spare))
        for position in range(bounds[tick.sweep], len(ops) if tick.closes else bounds[tick.sweep + 1]):
            op = ops[position]
            if op.kind < Kind.MOMENTS:
                on_my_rows(job, op, chunk, team)
            elif op.kind < Kind.GRADIENT:
                on_my_columns(op, chunk, team)
            elif op.kind < Kind.BARRIER:
                on_my_weights(job, op, chunk, pace, team)
            elif team.size > 1:
                turn += 1
                if not barrier(job, team, turn):
                    return


@entry
def run(
    jobs: np.ndarray,
    ops: np.ndarray,
    bounds: np.ndarray,
    spare: np.ndarray,
    member: int,
    team_size: int,
    first_tick: int,
    stop_tick: int,
) -> None:
    """One member's part of some ticks of `jobs[0]`. Each slice of a job may have a different team."""
    mode = float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    run_ticks(jobs[0], ops, bounds, Team(member, team_size, first_element(spare)), first_tick, stop_tick)
    set_float_mode(mode)
