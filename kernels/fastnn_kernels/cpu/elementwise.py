"""Passes that treat each element alone."""

import functools
from typing import Any

import numpy as np

from ..formulas import configured, hashing, operand_names
from ..formulas.activations import ACTIVATIONS
from ..staging import Value, cases, constant, either, kernel, span, when
from .job import Chunk, Job
from .matrix import Matrix
from .schedule.instructions import Finish, Instruction
from .tile import finished


def _derived(*numbers: Any) -> Any:
    return functools.reduce(hashing.derive, (number.astype(np.uint32) for number in numbers))


@kernel(shared=True)
def activate(job: Job, op: Instruction, chunk: Chunk, source: Matrix, target: Matrix, slopes: Matrix) -> None:
    columns, layer_key = op.columns, _derived(job.noise_key, chunk.step, op.stream)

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
                with when(slopes.exists):
                    slopes.store(row, column, slope)


@kernel()
def finish_rows(op: Instruction, rows: Value, source: Matrix, slopes: Matrix, target: Matrix) -> None:
    columns = op.columns
    for finish in cases(op.finish, Finish):
        for row in span(rows):
            for column in target.vectors(columns):
                target.store(row, column, finished(finish, source.load(row, column), slopes.row(row) + column))


@kernel(shared=True)
def multiply_add(rows: Value, columns: Value, source: Matrix, factor: Matrix, addend: Matrix, target: Matrix) -> None:
    """A null `factor` or `addend` is left out."""
    for multiplies in either(factor.exists):
        for adds in either(addend.exists):
            for row in span(rows):
                for column in target.vectors(columns):
                    value = source.load(row, column)
                    value = value * factor.load(row, column) if multiplies else value
                    target.store(row, column, value + addend.load(row, column) if adds else value)


@kernel()
def select(op: Instruction, rows: Value, target: Matrix) -> None:
    for row in span(rows):
        for column in target.vectors(op.columns):
            target.store(row, column, target.splat(0))
        target.store(row, op.position, constant(1, target.dtype))
