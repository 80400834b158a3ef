"""Softmax, forward and back.

A row's maximum, exponentials and total each wait for the one before. So each is done for a group
of rows before the next begins, which lets the processor overlap the rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..formulas import elementary
from ..staging import Pointer, Value, Variable, kernel, span, stack_array
from .matrix import Matrix


class RowGroup(NamedTuple):
    """Up to a vector's worth of rows, whose exp(logit − top) are in place."""

    first: Any
    rows: Any
    tops: Pointer
    totals: Pointer


def exponentiated(rows: Any, columns: Any, logits: Matrix, target: Matrix) -> Iterator[RowGroup]:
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


@kernel(shared=True)
def softmax(rows: Value, columns: Value, logits: Matrix, target: Matrix) -> None:
    for group in exponentiated(rows, columns, logits, target):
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
