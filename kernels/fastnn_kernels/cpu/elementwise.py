"""Passes that treat each element alone."""

import functools
from typing import Any

import numpy as np

from ..formulas import configured, hashing, operand_names
from ..formulas.activations import ACTIVATIONS
from ..plan.ops import Finish, Op
from ..staging import Value, cases, constant, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix
from .tile import finished


def _derived(*numbers: Any) -> Any:
    return functools.reduce(hashing.derive, (number.astype(np.uint32) for number in numbers))


@kernel(shared=True)
def activate(job: Job, op: Op, chunk: Chunk, source: Matrix, target: Matrix, slopes: Matrix) -> None:
    """If there are `slopes`, they become the formula's, times what they held if `op.finish` says so."""
    columns, compounds = op.columns, op.finish == Finish.MULTIPLY
    layer_key = _derived(job.noise_key, chunk.step, op.layer)

    for formula in cases(op.formula, ACTIVATIONS.values()):
        function = configured(formula, op.settings)
        for row in span(chunk.mine):
            row_key = _derived(layer_key, job.earlier_rows + chunk.offset + chunk.first + row)
            for column, padded in source.masked_vectors(columns):
                operands = [source.load(row, column)]
                if "noise" in operand_names(formula):
                    units = constant(range(source.lanes), np.uint32) + column.astype(np.uint32)
                    operands.append(hashing.uniform(hashing.derive(row_key, units), source.dtype))
                value, slope = function(*operands)
                target.store(row, column, padded(value))
                with when(slopes.exists & ~compounds):
                    slopes.store(row, column, slope)
                with when(compounds):
                    slopes.store(row, column, slope * slopes.load(row, column))


@kernel()
def finish_in_place(op: Op, rows: Value, target: Matrix, slopes: Matrix) -> None:
    columns = op.columns
    for finish in cases(op.finish, Finish):
        for row in span(rows):
            for column in target.vectors(columns):
                target.store(row, column, finished(finish, target.load(row, column), slopes.row(row) + column))


@kernel()
def select(op: Op, rows: Value, target: Matrix) -> None:
    for row in span(rows):
        for column in target.vectors(op.columns):
            target.store(row, column, target.splat(0))
        target.store(row, op.position, constant(1, target.dtype))
