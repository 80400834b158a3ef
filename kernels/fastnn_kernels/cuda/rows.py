"""A stage in which each block takes some rows through a run of operations.

Each chain of operations is one sum, whose totals go through the chain's other operations in registers. Rows past
the end of the batch are computed like the others, and nothing that leaves a block depends on them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import operations as ops
from ..graph.tensors import Tensor
from ..staging import when
from .block import QUAD, QuadMatrix, int32, loop, masked, quads
from .row_operations import Quad, RowBlock, prepare
from .schedule import PRODUCTS, RowStage
from .step import StagedStep
from .sums import Sum, compute, zero_quads
from .tuning import ceiling

Epilogue = Callable[[Any, Any, Any], None]  # (row, column, the quad of the chain's product if it has one)


def emit_rows(stage: RowStage, step: StagedStep) -> None:
    geometry, operations = step.geometry, step.schedule.operations
    for task in [int32(0)] if geometry.whole else step.block.tasks((step.rows + (geometry.rows - 1)) // geometry.rows):
        rows = RowBlock(step, stage, task * geometry.rows)
        products = {
            chain[0]: RowProduct(rows, op) for chain in stage.chains if isinstance(op := operations[chain[0]], PRODUCTS)
        }
        waiting = list(products.values())
        for product in waiting[:1]:
            product.ask_for_weights()
        for chain in stage.chains:
            if chain[0] in products:
                product, *waiting = waiting
                for following in waiting[:1]:
                    following.ask_for_weights()
                work = product.sum(_epilogue(rows, chain, chain[1:]))
            else:
                work = _each_quad(rows, chain[0].width, _epilogue(rows, chain, chain))
            compute(step.block, [work], step.dtype)


def _epilogue(rows: RowBlock, chain: list[Tensor], computed: list[Tensor]) -> Epilogue:
    formulas = {result: prepare(rows.step.schedule.operations[result], result, rows) for result in computed}

    def finish(row: Any, column: Any, total: Any) -> None:
        quad = Quad(rows, row, column)
        for result in chain:
            value = quad.values[result] = formulas[result](quad) if result in formulas else total
            for home in rows.homes(result):
                home.store(row, column, masked(value, column, result.width))

    return finish


def _each_quad(rows: RowBlock, width: int, epilogue: Epilogue) -> Sum:
    across = quads(width)

    def finish(item: Any, first: Any, totals: list[Any]) -> None:
        epilogue(item // across, item % across * QUAD, None)

    return Sum(rows.count * across, 0, 1, lambda item, part: [], finish)


class RowProduct:
    """The block's rows times some weights, or their transpose. A thread's tile is a quad of `height` rows."""

    def __init__(self, rows: RowBlock, op: ops.Linear | ops.LinearBackward) -> None:
        step, (x,) = rows.step, op.inputs
        geometry, tuning = step.geometry, step.tuning
        weights = step.parameter(op.weights) if isinstance(op, ops.Linear) else step.transpose(op.weights)
        assert weights is not None
        self.step, self.left, self.right = step, rows.matrix(x), weights
        self.depth, self.across = quads(x.width), quads(op.width)
        most = tuning.fit_tile_rows if geometry.alone else QUAD
        self.height = max(height for height in range(1, most + 1) if rows.count % height == 0)
        self.down = rows.count // self.height
        self.items = self.down * self.across
        room = min(geometry.threads, geometry.partials_size // (QUAD * self.height)) // self.items
        turns = ceiling(self.depth, max(1, min(room, tuning.slices)))
        self.slices = ceiling(self.depth, turns)
        self.held: Callable[[Any], Any] | None = None

    def ask_for_weights(self) -> None:
        """They take long to come from global memory, so a thread loads its share while it works on what is before."""
        step, turns = self.step, self.depth // self.slices
        count, registers = self.items * self.slices, turns * QUAD * step.dtype.itemsize // 4
        if not step.geometry.alone and count <= step.block.threads and registers <= step.tuning.early_quads:

            def load(index: Any) -> list[list[Any]]:
                right = self.right.at(index // self.items * QUAD, index % self.across * QUAD)
                return [_lines(right.at(turn * self.slices * QUAD, 0)) for turn in range(turns)]

            self.held = step.block.early(count, load)

    def sum(self, epilogue: Epilogue) -> Sum:
        def finish(item: Any, first: Any, totals: list[Any]) -> None:
            for number, total in enumerate(totals):
                epilogue(item // self.across + (first + number) * self.down, item % self.across * QUAD, total)

        return Sum(self.items, self.height, self.slices, self._partial, finish)

    def _partial(self, item: Any, part: Any) -> list[Any]:
        """A tile's rows lie `down` apart, so that a warp's loads fall in different banks."""
        left, right = (
            self.left.at(item // self.across, part * QUAD),
            self.right.at(part * QUAD, item % self.across * QUAD),
        )
        totals, stride = zero_quads(self.height, self.step.dtype), self.slices * QUAD
        turns, rest = divmod(self.depth, self.slices)

        def add(depth: Any, lines: list[Any]) -> None:
            factors = left.at(0, depth)
            for number, total in enumerate(totals):
                factor, value = factors.load(number * self.down), total.value
                for lane, line in enumerate(lines):
                    value = value.plus_product(factor.shuffle([lane] * QUAD), line)
                total.value = value

        if self.held:
            for turn, lines in enumerate(self.held(part * self.items + item)):
                add(turn * stride, lines)
        else:
            for depth in loop(turns * stride, stride, unroll=self.step.unroll):
                add(depth, _lines(right.at(depth, 0)))
        if rest:
            with when(np.less(part, rest)):
                add(turns * stride, _lines(right.at(turns * stride, 0)))
        return [total.value for total in totals]


def _lines(matrix: QuadMatrix) -> list[Any]:
    return [matrix.load(row) for row in range(QUAD)]
