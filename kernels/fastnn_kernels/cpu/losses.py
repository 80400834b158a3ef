"""A chunk's losses, and their slopes by the outputs."""

from typing import Any

import numpy as np

from ..formulas import configured, elementary, losses
from ..plan.ops import Op
from ..staging import Pointer, Variable, cases, either, kernel, span, stack_array, when
from .job import TALLY_STRIDE, Chunk, Job
from .matrix import Matrix
from .softmax import exponentiated
from .tables import row_at


def _weight(job: Job, op: Op, table_row: Any) -> Any:
    weight = Variable(op.output_weight)
    with when(job.row_weights != 0):
        weight.value *= Pointer.at(job.row_weights, weight.value.dtype)[table_row]
    return weight.value


def tally(job: Job, index: Any, amount: Any) -> None:
    """Each row adds to a sum of its own, so the total does not depend on which thread had the row."""
    tallies = Pointer.at(job.tallies, np.float64)
    tallies[index * TALLY_STRIDE] += amount.astype(np.float64)


@kernel(shared=True)
def elementwise_loss(
    job: Job, op: Op, chunk: Chunk, outputs: Matrix, targets: Matrix, deltas: Matrix
) -> None:
    columns, per_row = op.columns, 1 / chunk.batch_rows.astype(outputs.dtype)
    for formula in cases(op.formula, losses.ELEMENTWISE_LOSSES.values()):
        function = configured(formula, op.settings)
        for row in span(chunk.mine):
            weight = _weight(job, op, row_at(job, chunk.position + row))
            total = Variable(outputs.splat(0))
            for column in outputs.vectors(columns):
                loss, slope = function(outputs.load(row, column), targets.load(row, column))
                real = outputs.real(column, columns)
                total.value += np.where(real, loss, 0)
                deltas.store(row, column, np.where(real, slope * (weight * per_row), 0))
            with when(op.reported != 0):
                tally(job, chunk.first + row, weight * total.value.reduce())


@kernel(shared=True)
def cross_entropy(job: Job, op: Op, chunk: Chunk, logits: Matrix, targets: Matrix, deltas: Matrix) -> None:
    """Against `targets` if there are any, or else the job's labels."""
    columns, per_row = op.columns, 1 / chunk.batch_rows.astype(logits.dtype)
    log_totals = stack_array(logits.lanes, logits.dtype)
    for group in exponentiated(chunk.mine, columns, logits, deltas):
        log_totals[0] = elementary.log(group.totals.load(0, logits.lanes))
        for labelled in either(~targets.exists):
            for member in span(group.rows):
                row, top, log_total = group.first + member, group.tops[member], log_totals[member]
                table_row = row_at(job, chunk.position + row)
                weight, inverse = _weight(job, op, table_row), 1 / group.totals[member]
                total = Variable(logits.splat(0))
                if labelled:
                    label = Pointer.at(job.labels, np.int32)[table_row]
                for column in logits.vectors(columns):
                    if labelled:
                        units = logits.lane_numbers(column)
                        target = np.where(units == label.astype(units.dtype), logits.splat(1), 0)
                    else:
                        target = targets.load(row, column)
                    log_probability = logits.load(row, column) - top - log_total
                    loss, slope = losses.cross_entropy(
                        log_probability, deltas.load(row, column) * inverse, target
                    )
                    total.value += loss
                    deltas.store(row, column, slope * (weight * per_row))
                with when(op.reported != 0):
                    # One label's loss needs no sum over the lanes.
                    loss = (
                        log_total - (logits.row(row)[label.astype(np.int64)] - top)
                        if labelled
                        else total.value.reduce()
                    )
                    tally(job, chunk.first + row, weight * loss)
