"""The optimizer's pass over a block of weights."""

from typing import Any, NamedTuple

import numpy as np

from ..formulas import configured, updates
from ..plan.ops import Op
from ..staging import Pointer, Value, Variable, cases, constant, either, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix
from .tables import tally


class Gradient(NamedTuple):
    """Row i is the sum of the shards' row i; or, with one shard, that row times `factors[i]` if given."""

    rows: Matrix
    factors: Matrix
    shards: Any


@kernel(lambda job, chunk, like: like.dtype)
def learning_rate(job: Job, chunk: Chunk, like: Pointer) -> Value:
    rate = Variable(constant(0, np.float64))
    with when(job.rates != 0):
        rate.value = Pointer.at(job.rates, np.float64)[(chunk.step - job.first_step) * job.rate_step]
    return rate.value.astype(like.dtype)


@kernel(lambda job, chunk, like: like.dtype)
def debiasing(job: Job, chunk: Chunk, like: Pointer) -> Value:
    return updates.debiasing((chunk.step + 1).astype(like.dtype), *job.optimizer.log_betas)


class Pace(NamedTuple):
    rate: Any
    debiasing: Any


@kernel(shared=True)
def update(
    job: Job,
    op: Op,
    chunk: Chunk,
    pace: Pace,
    first: Value,
    rows: Value,
    columns: Value,
    gradient: Gradient,
    weights: Matrix,
) -> None:
    """Updates `rows` rows of a segment, which begin at its row `first`, and tallies their penalty."""
    optimizer, treatment, shard_stride = job.optimizer, op.treatment, op.shard_stride
    batch_rows, distances = chunk.batch_rows.astype(weights.dtype), optimizer.moments
    l1, l2 = treatment.l1, treatment.l2 + treatment.decay * optimizer.ridge / batch_rows
    rate = pace.rate * treatment.rate
    decay, rate = rate * optimizer.weight_decay * treatment.decay, rate * pace.debiasing
    penalised = (l1 > 0) | (l2 > 0)

    for formula in cases(optimizer.formula, updates.RULES.values()):
        rule = configured(formula, optimizer.settings)
        for regularised in either(penalised | (decay > 0)):
            for summed in either(gradient.shards > 1):
                for row in span(rows):
                    factor, penalty = Variable(weights.splat(1)), Variable(weights.splat(0))
                    with when(gradient.factors.exists):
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
                            rate, slope.value, *(moment.load(column, weights.lanes) for moment in moments)
                        )
                        weights.store(row, column, weight + change)
                        for moment, value in zip(moments, new, strict=True):
                            moment[column] = value
                    if regularised:
                        with when(penalised):
                            tally(job, treatment.tally + first + row, penalty.value.reduce() * batch_rows)
