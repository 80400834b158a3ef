"""A first layer whose input is an encoded table. `graph/encoding.py` has the idea."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import operations as ops
from ..graph import steps
from ..graph.tensors import Tensor
from ..running_sums import between, emit_running_sums
from ..staging import Variable, constant
from .block import QUAD, int32, loop, quads
from .columns import ColumnTask, Finish, gradient_sum
from .lowering import ENCODING, Lookup
from .records import read
from .row_operations import Quad, QuadFormula, RowBlock, prepare
from .schedule import StepSchedule, SumsStage
from .step import StagedStep
from .sums import Sum
from .tuning import ceiling


class _Numbers:
    """An encoding's, which lie among the settings as `lowering.settings_of` lists them."""

    def __init__(self, op: ops.EncodedLinear, step: StagedStep) -> None:
        self.encoding = op.encoding
        self._starts = step.memory(step.traversal.settings) + step.schedule.setting_starts[ENCODING]
        self._by_input = self._starts + (op.encoding.cells + 1)

    def start(self, cell: Any) -> Any:
        return int32(read(self._starts, cell))

    def scaling(self, index: Any) -> tuple[Any, Any]:
        return read(self._by_input, index), read(self._by_input, self.encoding.inputs + index)

    def cell(self, index: Any) -> Any:
        return int32(read(self._by_input, 2 * self.encoding.inputs + index))


def sums_tasks(stage: SumsStage, schedule: StepSchedule, rows: int) -> int:
    return ceiling(stage.product.encoding.cells * quads(stage.result.width), schedule.geometry.threads)


def emit_sums(stage: SumsStage, step: StagedStep) -> None:
    """A thread takes a quad of one cell."""
    op, across, zero = stage.product, quads(stage.result.width), constant([0] * QUAD, step.dtype)
    for _ in step.block.phase():
        numbers = _Numbers(op, step)
        for item in step.block.spread(op.encoding.cells * across):
            cell, column = int32(item // across), int32(item % across) * QUAD
            first = numbers.start(cell)
            weights, table = (
                step.parameter(op.weights).at(first, column),
                step.tensor(stage.result).at(first + cell, column),
            )
            emit_running_sums(
                (numbers.start(cell + 1) - first).astype(np.int64),
                cell < op.encoding.ramps,
                zero,
                lambda index: numbers.scaling(first + int32(index)),
                lambda index: weights.load(int32(index)),
                lambda index, total: table.store(int32(index), 0, total),
            )


@prepare.register
def _lookup(op: Lookup, result: Tensor, rows: RowBlock) -> QuadFormula:
    step, encoding = rows.step, op.product.encoding

    def looked_up(quad: Quad) -> Any:
        numbers, total = _Numbers(op.product, step), Variable(constant([0] * QUAD, step.dtype))
        positions, table = rows.matrix(op.x).at(quad.row, 0).data, step.tensor(op.sums).at(0, quad.column)
        for cell in loop(encoding.ramps):
            position, first = read(positions, cell), numbers.start(cell)
            below = np.minimum(int32(position), numbers.start(cell + 1) - first - 1)
            pair = table.at(first + cell + below, 0)
            total.value += between(pair.load(0), pair.load(1), position - step.real(below))
        for cell in loop(encoding.cells, start=encoding.ramps):
            total.value += table.load(numbers.start(cell) + cell + int32(read(positions, cell)))
        return total.value

    return looked_up


@gradient_sum.register
def _encoded_gradient(op: ops.EncodedGradient, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    """Each thread works out its own inputs from the positions. A scatter would need atomics, which have no order."""
    step, encoding = task.step, op.forward.encoding

    def terms(row: Any, column: Any) -> Callable[[Any], list[Any]]:
        numbers, positions, dy = _Numbers(op.forward, step), step.tensor(op.x), step.tensor(op.dy).at(0, column)

        def input_of(index: Any) -> Callable[[Any], Any]:
            cell = numbers.cell(own := np.minimum(index, encoding.inputs - 1))
            (centre, factor), offset = numbers.scaling(own), step.real(own - numbers.start(cell))
            factor = np.where(index < encoding.inputs, factor, 0)  # the padding stays zero

            def at(example: Any) -> Any:
                past = read(positions.at(example, 0).data, cell) - offset
                is_one = np.where(cell < encoding.ramps, np.minimum(np.maximum(past, 0), 1), step.real(past == 1))
                return (is_one - centre) * factor

            return at

        inputs = [input_of(row + lane) for lane in range(QUAD)]
        return lambda example: [at(example) * dy.load(example) for at in inputs]

    return task.over_batch(QUAD, terms, finish)
