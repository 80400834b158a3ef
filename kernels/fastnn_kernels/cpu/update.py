"""The optimizer's pass over a block of weights."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..formulas import configured, updates
from ..staging import Pointer, Value, Variable, cases, constant, either, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix, Operands
from .schedule.instructions import Instruction
from .tables import tally


class Gradient(NamedTuple):
    """Row i is the sum of the shards' row i; or, with one shard, that row times `factors[i]` if given."""

    rows: Matrix
    factors: Matrix
    shards: Any


class StepSizes(NamedTuple):
    """What all the updates of a step share."""

    rate: Any  # debiased
    decay: Any
    ridge: Any
    batch_rows: Any
    clip: Any  # multiplies the gradient


@kernel(lambda job, chunk, like: types.NamedUniTuple(like.dtype, len(StepSizes._fields), StepSizes))
def step_sizes(job: Job, chunk: Chunk, like: Pointer) -> StepSizes:
    optimizer, batch_rows = job.optimizer, chunk.batch_rows.astype(like.dtype)
    rate, debiasing = Variable(constant(0, like.dtype)), Variable(constant(1, like.dtype))
    with when(job.rates != 0):
        rates = Pointer.at(job.rates, np.float64)
        rate.value = rates[(chunk.step - job.first_step) * job.rate_step].astype(like.dtype)
        with when(np.maximum(*optimizer.log_betas) > -np.inf):
            debiasing.value = updates.debiasing((chunk.step + 1).astype(like.dtype), *optimizer.log_betas)
    decay, ridge = rate.value * optimizer.weight_decay, optimizer.ridge / batch_rows
    return StepSizes(rate.value * debiasing.value, decay, ridge, batch_rows, constant(1, like.dtype))


@kernel(lambda job, count, squares, sizes: sizes)
def clipped(job: Job, count: Value, squares: Matrix, sizes: StepSizes) -> StepSizes:
    """In float64, where no float32's square overflows. A norm that does gives NaN, and so counts as divergence."""
    total = Variable(squares.splat(0).astype(np.float64))
    for column in squares.vectors(count):
        norms = squares.load(0, column).astype(np.float64)
        total.value += norms * norms
    norm = np.sqrt(total.value.reduce())
    limit: Any = job.optimizer.clip_norm
    factor = np.where(norm < np.inf, np.minimum(limit.astype(np.float64) / norm, 1), np.nan)
    return sizes._replace(clip=factor.astype(squares.dtype))


@kernel(shared=True)
def sum_squares(op: Instruction, sizes: StepSizes, first: Value, stop: Value, on: Operands) -> None:
    """Keeps the root for each row's gradient, with its penalties' slope."""
    l1, l2 = op.group.l1, op.group.l2 + op.group.decay * sizes.ridge
    for row in span(stop, start=first):
        total = Variable(on.weights.splat(0).astype(np.float64))
        for column in on.weights.vectors(op.columns):
            slope = Variable(updates.penalty(on.weights.load(row, column), l1, l2)[1])
            for shard in span(op.shards):
                slope.value += on.deltas.load(row, shard * op.shard_stride + column)
            wide = slope.value.astype(np.float64)
            total.value += wide * wide
        on.target.store(row, 0, np.sqrt(total.value.reduce()).astype(on.target.dtype))


@kernel(shared=True)
def update(
    job: Job,
    op: Instruction,
    sizes: StepSizes,
    first: Any,
    rows: Value,
    columns: Value,
    gradient: Gradient,
    weights: Matrix,
) -> None:
    """Updates some rows of a segment, and tallies their penalty. A row past its depth is its bias."""
    optimizer, group, shard_stride, depth = job.optimizer, op.group, op.shard_stride, op.depth
    distances, rate = optimizer.moments, sizes.rate * group.rate
    strengths = group.l1, group.l2 + group.decay * sizes.ridge, sizes.decay * group.rate * group.decay
    penalised = strengths[0] + strengths[1] > 0

    for formula in cases(optimizer.formula, updates.RULES.values()):
        rule = configured(formula, optimizer.settings)
        for regularised in either(penalised | (strengths[2] > 0)):
            for summed in either(gradient.shards > 1):
                for row in span(rows):
                    factor, penalty = Variable(weights.splat(1)), Variable(weights.splat(0))
                    is_weight = first + row < depth
                    l1, l2, decay = (np.where(is_weight, strength, 0) for strength in strengths)
                    with when(gradient.factors.exists & is_weight):
                        factor.value = gradient.factors.data[first + row].broadcast(weights.lanes)
                    moments = [weights.row(row) + distance for distance in distances[: updates.moment_count(formula)]]
                    for column in weights.vectors(columns):
                        weight, slope = weights.load(row, column), Variable(gradient.rows.load(row, column))
                        if summed:
                            for shard in span(gradient.shards, start=1):
                                slope.value += gradient.rows.load(row, shard * shard_stride + column)
                        else:
                            slope.value *= factor.value
                        if regularised:
                            cost, pull = updates.penalty(weight, l1, l2)
                            penalty.value += cost
                            slope.value += pull
                            weight -= decay * weight
                        change, *new = rule(
                            rate, slope.value * sizes.clip, *(moment.load(column, weights.lanes) for moment in moments)
                        )
                        weights.store(row, column, weight + change)
                        for moment, value in zip(moments, new, strict=True):
                            moment[column] = value
                    if regularised:
                        with when(penalised & is_weight):
                            tally(job, group.tally + first + row, penalty.value.reduce() * sizes.batch_rows)


@kernel(shared=True)
def penalize(job: Job, op: Instruction, sizes: StepSizes, first: Value, stop: Value, weights: Matrix) -> None:
    for row in span(stop, start=first):
        penalty = Variable(weights.splat(0))
        for column in weights.vectors(op.columns):
            penalty.value += updates.penalty(weights.load(row, column), op.group.l1, op.group.l2)[0]
        tally(job, op.group.tally + row, penalty.value.reduce() * sizes.batch_rows)
