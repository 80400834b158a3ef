"""A chunk's losses, and their slopes by the outputs."""

from typing import Any

import numpy as np

from ..formulas import Formula, configured, elementary, losses
from ..staging import Pointer, Variable, cases, constant, either, kernel, span, stack_array, when
from .job import Chunk, Job
from .matrix import Matrix
from .schedule.instructions import Instruction
from .softmax import exponentiated, exponentiated_across, is_narrow
from .tables import entry_at, row_at, tally

LEAST_RUN_ROWS = 4


def row_weight(job: Job, op: Instruction, position: Any) -> Any:
    weight = Variable(op.output_weight)
    with when(job.row_weights != 0):
        given = Pointer.at(job.row_weights, weight.value.dtype)[row_at(job, position)]
        weight.value *= np.where(entry_at(job, position) < 0, 0, given)
    return weight.value


@kernel(shared=True)
def elementwise_loss(job: Job, op: Instruction, chunk: Chunk, outputs: Matrix, targets: Matrix, deltas: Matrix) -> None:
    columns, per_row = op.columns, 1 / chunk.batch_rows.astype(outputs.dtype)
    first, second = (stack_array(outputs.lanes, outputs.dtype) for _ in range(2))

    def by_rows(function: Formula) -> None:
        for row in span(chunk.mine):
            weight = row_weight(job, op, chunk.position + row)
            total = Variable(outputs.splat(0))
            for column, padded in outputs.masked_vectors(columns):
                loss, slope = function(outputs.load(row, column), targets.load(row, column))
                total.value += padded(loss)
                deltas.store(row, column, padded(slope * (weight * per_row)))
            tally(job, chunk.first + row, op.reported * weight * total.value.reduce())

    def down_the_column(function: Formula) -> None:
        """One output would fill one lane, so a vector takes a run of rows."""
        first[0] = second[0] = outputs.splat(0)
        for top in span(chunk.mine, outputs.lanes):
            count = np.minimum(chunk.mine - top, outputs.lanes)
            for lane in span(count):
                first[lane], second[lane] = outputs.row(top + lane)[0], targets.row(top + lane)[0]
            first[0], second[0] = function(first.load(0, outputs.lanes), second.load(0, outputs.lanes))
            for lane in span(count):
                weight = row_weight(job, op, chunk.position + top + lane)
                deltas.store(top + lane, 0, second[lane] * (weight * per_row))
                tally(job, chunk.first + top + lane, op.reported * weight * first[lane])

    for formula in cases(op.formula, losses.ELEMENTWISE_LOSSES.values()):
        for tall in either((columns == 1) & (chunk.rows >= LEAST_RUN_ROWS)):
            (down_the_column if tall else by_rows)(configured(formula, op.settings))


def _label(job: Job, position: Any) -> Any:
    return Pointer.at(job.labels, np.int32)[row_at(job, position)]


def _cross_entropy_across(job: Job, op: Instruction, chunk: Chunk, logits: Matrix, deltas: Matrix) -> None:
    dtype, lanes = logits.dtype, logits.lanes
    labels, weights, reports = (stack_array(lanes, dtype) for _ in range(3))
    labels[0] = weights[0] = logits.splat(0)
    for group in exponentiated_across(chunk.mine, op.columns, logits):
        for lane in span(group.rows):
            position = chunk.position + group.first + lane
            labels[lane], weights[lane] = _label(job, position).astype(dtype), row_weight(job, op, position)
        label, weight, total = labels.load(0, lanes), weights.load(0, lanes), Variable(logits.splat(0))
        log_total, inverse, share = (
            elementary.log(group.total),
            1 / group.total,
            weight / chunk.batch_rows.astype(dtype),
        )
        for column in span(op.columns):
            target = np.where(label == column.astype(dtype), logits.splat(1), 0)
            loss, slope = losses.cross_entropy(
                group.shifted.load(column, 0) - log_total, group.powers.load(column, 0) * inverse, target
            )
            total.value += loss
            group.powers.store(column, 0, slope * share)
        group.store(op.columns, deltas)
        reports[0] = op.reported * weight * total.value
        for lane in span(group.rows):
            tally(job, chunk.first + group.first + lane, reports[lane])


@kernel(shared=True)
def cross_entropy(job: Job, op: Instruction, chunk: Chunk, logits: Matrix, targets: Matrix, deltas: Matrix) -> None:
    """Against `targets` if there are any, or else the job's labels."""
    columns, per_row = op.columns, 1 / chunk.batch_rows.astype(logits.dtype)
    log_totals = stack_array(logits.lanes, logits.dtype)
    narrow = is_narrow(chunk.rows, columns, logits.lanes) & ~targets.exists
    with when(narrow):
        _cross_entropy_across(job, op, chunk, logits, deltas)
    for group in exponentiated(np.where(narrow, 0, chunk.mine), columns, logits, deltas):
        log_totals[0] = elementary.log(group.totals.load(0, logits.lanes))
        for labelled in either(~targets.exists):
            for member in span(group.rows):
                row, top, log_total = group.first + member, group.tops[member], log_totals[member]
                weight, inverse = row_weight(job, op, chunk.position + row), 1 / group.totals[member]

                def score(column: Any, target: Any) -> tuple[Any, Any]:
                    logit, power = (matrix.row(row).load(column, target.lanes) for matrix in (logits, deltas))
                    loss, slope = losses.cross_entropy(logit - top - log_total, power * inverse, target)
                    return loss, slope * (weight * per_row)

                if labelled:  # the target is 0 in every column but one
                    label = _label(job, chunk.position + row).astype(np.int64)
                    loss, slope_at_label = score(label, constant(1, logits.dtype))
                    for column in logits.vectors(columns):
                        deltas.store(row, column, score(column, logits.splat(0))[1])
                    deltas.store(row, label, slope_at_label)
                else:
                    total = Variable(logits.splat(0))
                    for column in logits.vectors(columns):
                        shares, slopes = score(column, targets.load(row, column))
                        total.value += shares
                        deltas.store(row, column, slopes)
                    loss = total.value.reduce()
                tally(job, chunk.first + row, op.reported * weight * loss)
