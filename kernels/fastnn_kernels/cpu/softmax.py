"""Softmax, forward and back.

A row's maximum, exponentials and total each wait for the one before. So each is done for a group
of rows before the next begins, which lets the processor overlap the rows. Narrow rows are transposed
instead, so that a vector has one column of many rows and nothing is summed across its lanes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..formulas import elementary
from ..staging import Pointer, Value, Variable, kernel, span, stack_array, when
from .matrix import Matrix, Ragged
from .packing import transposed

NARROW_VECTORS = 2


class RowGroup(NamedTuple):
    """Up to a vector's worth of rows, whose exp(logit − top) are in place."""

    first: Any
    rows: Any
    tops: Pointer
    totals: Pointer


def exponentiated(rows: Any, columns: Any, logits: Matrix | Ragged, target: Matrix | Ragged) -> Iterator[RowGroup]:
    tops, totals = (stack_array(logits.lanes, logits.dtype) for _ in range(2))
    totals[0] = logits.splat(1)
    for first in span(rows, logits.lanes):
        count = np.minimum(rows - first, logits.lanes)
        for row in span(count):
            top = Variable(logits.splat(-np.inf))
            for column, padded in logits.masked_vectors(columns):
                top.value = np.maximum(top.value, padded(logits.load(first + row, column), -np.inf))
            tops[row] = top.value.reduce(np.maximum)
        for row in span(count):
            total = Variable(logits.splat(0))
            for column, padded in logits.masked_vectors(columns):
                power = padded(elementary.exp_of_negative(logits.load(first + row, column) - tops[row]))
                target.store(first + row, column, power)
                total.value += power
            totals[row] = total.value.reduce()
        yield RowGroup(first, count, tops, totals)


class ColumnGroup(NamedTuple):
    """The same, as a vector for each column."""

    first: Any
    rows: Any
    shifted: Matrix  # logit − top
    powers: Matrix
    total: Any

    def store(self, columns: Any, target: Matrix) -> None:
        """Turns `powers`, whatever they now hold, back into rows."""
        for column in target.vectors(columns):
            vectors = transposed([self.powers.load(column + lane, 0) for lane in range(target.lanes)])
            for lane, vector in reversed(list(enumerate(vectors))):
                target.store(self.first + np.minimum(lane, self.rows - 1), column, vector)


def is_narrow(rows: Any, columns: Any, lanes: int) -> Any:
    return (columns <= NARROW_VECTORS * lanes) & (2 * rows > lanes)


def exponentiated_across(rows: Any, columns: Any, logits: Matrix) -> Iterator[ColumnGroup]:
    """The bits are those of `exponentiated`."""
    lanes = logits.lanes
    shifted, powers = (Matrix(stack_array(NARROW_VECTORS * lanes * lanes, logits.dtype), lanes) for _ in range(2))
    for column in span(NARROW_VECTORS * lanes, start=columns):
        powers.store(column, 0, logits.splat(0))
    for first in span(rows, lanes):
        count, top = np.minimum(rows - first, lanes), Variable(logits.splat(-np.inf))
        for column in logits.vectors(columns):
            square = [logits.load(first + np.minimum(lane, count - 1), column) for lane in range(lanes)]
            for lane, vector in enumerate(transposed(square)):
                shifted.store(column + lane, 0, vector)
        for column in span(columns):
            top.value = np.maximum(top.value, shifted.load(column, 0))
        for column in span(columns):
            shifted.store(column, 0, gap := shifted.load(column, 0) - top.value)
            powers.store(column, 0, elementary.exp_of_negative(gap))
        sums = [powers.load(lane, 0) + powers.load(lanes + lane, 0) for lane in range(lanes)]
        while half := len(sums) // 2:
            sums = [low + high for low, high in zip(sums[:half], sums[half:], strict=True)]
        yield ColumnGroup(first, count, shifted, powers, sums[0])


@kernel(shared=True)
def softmax(rows: Any, columns: Value, logits: Matrix, target: Matrix) -> None:
    narrow = is_narrow(rows, columns, logits.lanes)
    with when(narrow):
        for across in exponentiated_across(rows, columns, logits):
            inverse = 1 / across.total
            for column in span(columns):
                across.powers.store(column, 0, across.powers.load(column, 0) * inverse)
            across.store(columns, target)
    for group in exponentiated(np.where(narrow, 0, rows), columns, logits, target):
        for row in span(group.rows):
            inverse = 1 / group.totals[row]
            for column in target.vectors(columns):
                target.store(group.first + row, column, target.load(group.first + row, column) * inverse)


@kernel()
def softmax_backward(rows: Value, columns: Value, outputs: Matrix, deltas: Matrix, target: Matrix) -> None:
    for row in span(rows):
        total = Variable(outputs.splat(0))
        for column in outputs.vectors(columns):
            total.value += outputs.load(row, column) * deltas.load(row, column)
        mean = total.value.reduce()
        for column in outputs.vectors(columns):
            target.store(row, column, outputs.load(row, column) * (deltas.load(row, column) - mean))
