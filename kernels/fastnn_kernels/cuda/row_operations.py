"""What each operation on rows computes, a quad at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..expressions.evaluation import RowLoss
from ..formulas import configured, elementary, hashing, losses, normalization, operand_names
from ..graph import operations as ops
from ..graph import steps
from ..graph.tensors import Features, Operation, Parameter, Tensor
from ..staging import Value, Variable, constant, when
from .block import ALIGNMENT, QUAD, QuadMatrix, int32, lanes, loop, masked, quads
from .lowering import AddBias, Slope, StandardizeRowsSlope
from .records import read
from .schedule import RowStage
from .step import StagedStep
from .sums import folded

MOST_PARTS = 16  # threads that share a sum across a row


class RowBlock:
    """The rows that a block has in hand: `count` of the batch, from `top` on."""

    def __init__(self, step: StagedStep, stage: RowStage, top: Any) -> None:
        self.step, self.stage, self.top, self.count = step, stage, top, step.geometry.rows

    def homes(self, tensor: Tensor) -> list[QuadMatrix]:
        """Where these rows of it are kept, the nearest first."""
        step, shared = self.step, self.stage.shared
        near = [step.in_shared(tensor, shared[tensor])] if tensor in shared else []
        is_kept = tensor in step.schedule.resident or tensor in step.schedule.spilled
        return [*near, step.tensor(tensor).at(self.top, 0)] if is_kept else near

    def matrix(self, tensor: Tensor) -> QuadMatrix:
        shared = self.stage.shared
        return self.step.in_shared(tensor, shared[tensor]) if tensor in shared else self.homes(tensor)[0]

    def reduce(
        self, place: int, width: int, term: Callable[["Quad"], Any], combine: Any = np.add, neutral: float = 0
    ) -> Callable[["Quad"], Any]:
        """A phase that combines the terms of each row. Up to four results are alive at once, each in its `place`."""
        block, dtype = self.step.block, self.step.dtype
        parts = min(quads(width), MOST_PARTS, block.threads // self.count)
        partials = block.shared(dtype) + place * block.threads
        for _ in block.phase():
            for item in block.share(self.count * parts):
                total = Variable(constant([neutral] * QUAD, dtype))
                for column in loop(width, parts * QUAD, start=item % parts * QUAD):
                    value = masked(term(Quad(self, item // parts, column)), column, width, neutral)
                    total.value = combine(total.value, value)
                partials[item] = total.value.reduce(combine)

        def of_row(quad: Quad) -> Any:
            own = partials + quad.row * parts
            return folded([read(own, part) for part in range(parts)], combine)

        return of_row


class Quad:
    """Four columns of one row. Indexing it with a tensor or a vector of parameters gives their values there."""

    def __init__(self, rows: RowBlock, row: Any, column: Any) -> None:
        self.rows, self.step, self.row, self.column = rows, rows.step, row, column
        self.values: dict[Tensor, Any] = {}

    def __getitem__(self, operand: Tensor | Parameter) -> Any:
        if isinstance(operand, Parameter):
            return self.step.parameter(operand).load(0, self.column)
        if operand not in self.values:
            self.values[operand] = self.rows.matrix(operand).load(self.row, self.column)
        return self.values[operand]

    def statistics(self, tensor: Tensor) -> list[Any]:
        both = self.step.tensor(tensor).at(0, self.column)
        return [both.load(0), both.load(1)]

    @property
    def in_batch(self) -> Any:
        return self.rows.top + self.row < self.step.rows

    @functools.cached_property
    def position(self) -> Any:
        """In the traversal. Past the end of the batch, its last row stands in."""
        return self.step.first + np.minimum(self.rows.top + self.row, self.step.rows - 1).astype(np.int64)

    @functools.cached_property
    def entry(self) -> Any:
        step = self.step
        entry = Variable(int32(self.position // step.schedule.repeats))
        with when((order := step.traversal.order) != 0):
            entry.value = read(step.block.memory(order, np.int32), entry.value)
        return entry.value

    @property
    def table_row(self) -> Any:
        return np.maximum(self.entry, ~self.entry).astype(np.int64)

    def gathered(self, table: Value, width: int) -> Any:
        """From a table without padding."""
        row = self.step.memory(table) + self.table_row * width
        if width % QUAD == 0:
            return row.load(self.column, QUAD, ALIGNMENT)
        values = [read(row, np.minimum(self.column + lane, width - 1)) for lane in range(QUAD)]
        return values[0].broadcast(QUAD).with_lanes(values)

    def one_hot(self, column: Any) -> Any:
        return np.where(lanes(self.column) == column, self.step.real(1), 0)


QuadFormula = Callable[[Quad], Any]


@functools.singledispatch
def prepare(op: Operation, result: Tensor, rows: RowBlock) -> QuadFormula:
    """Emits the phases that an operation needs first, if any. The function that it returns emits a quad's value."""
    raise NotImplementedError(f"CUDA has no {type(op).__name__}")


@prepare.register
def _features(op: Features, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad.gathered(rows.step.traversal.features, result.width)


@prepare.register
def _targets(op: steps.Targets, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad.gathered(rows.step.traversal.targets, result.width)


@prepare.register
def _one_hot(op: steps.OneHot, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad.one_hot(int32(quad.position % result.width))


@prepare.register
def _add_bias(op: AddBias, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad[op.x] + quad[op.bias]


@prepare.register
def _add(op: ops.Add, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad[op.x] + quad[op.addend]


@prepare.register
def _multiply(op: ops.Multiply, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad[op.x] * quad[op.factor]


@prepare.register
def _rescale(op: ops.Rescale, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad[op.x] * quad[op.gain] + quad[op.shift] if op.shift else quad[op.x] * quad[op.gain]


def _activation(op: ops.Activate, name: str, x: Value, quad: Quad) -> tuple[Any, Any]:
    """Its value and its slope."""
    formula, step, operands = op.function, quad.step, [x]
    if "noise" in operand_names(formula):
        key = step.job.noise_key.astype(np.uint32)
        for counter in (step.job.first_step + step.number, int32(op.stream), quad.rows.top + quad.row):
            key = hashing.derive(key, counter.astype(np.uint32))
        operands.append(hashing.uniform(hashing.derive(key, lanes(quad.column).astype(np.uint32)), step.dtype))
    return configured(formula, step.settings(name))(*operands)


@prepare.register
def _activate(op: ops.Activate, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: _activation(op, result.name, quad[op.x], quad)[0]


@prepare.register
def _slope(op: Slope, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: quad[op.dy] * _activation(op.forward, op.activation, quad[op.x], quad)[1]


def _softmax_terms(x: Tensor, rows: RowBlock) -> Callable[[Quad], tuple[Any, Any]]:
    """x less its row's greatest, and the row's sum of the exponentials of that."""
    top = rows.reduce(0, x.width, lambda quad: quad[x], np.maximum, -np.inf)
    total = rows.reduce(1, x.width, lambda quad: elementary.exp_of_negative(quad[x] - top(quad)))
    return lambda quad: (quad[x] - top(quad), total(quad))


@prepare.register
def _softmax(op: ops.Softmax, result: Tensor, rows: RowBlock) -> QuadFormula:
    terms = _softmax_terms(op.x, rows)
    return lambda quad: _probability(*terms(quad))


def _probability(shifted: Any, total: Any) -> Any:
    return elementary.exp_of_negative(shifted) * (1 / total)


@prepare.register
def _softmax_backward(op: ops.SoftmaxBackward, result: Tensor, rows: RowBlock) -> QuadFormula:
    mean = rows.reduce(0, result.width, lambda quad: quad[op.dy] * quad[op.y])
    return lambda quad: quad[op.y] * (quad[op.dy] - mean(quad))


def _row_standard(x: Tensor, epsilon: float, rows: RowBlock) -> Callable[[Quad], tuple[Any, Any]]:
    """x standardized, and the inverse of its row's deviation."""
    total = rows.reduce(0, x.width, lambda quad: quad[x])

    def square(quad: Quad) -> Any:
        gap = quad[x] - total(quad) / x.width
        return gap * gap

    squares = rows.reduce(1, x.width, square)

    def standard(quad: Quad) -> tuple[Any, Any]:
        inverse = normalization.inverse_deviation(squares(quad) / x.width, epsilon)
        return normalization.standardized(quad[x], total(quad) / x.width, inverse), inverse

    return standard


@prepare.register
def _standardize_rows(op: ops.StandardizeRows, result: Tensor, rows: RowBlock) -> QuadFormula:
    standard = _row_standard(op.x, op.epsilon, rows)
    return lambda quad: standard(quad)[0]


@prepare.register
def _standardize_rows_slope(op: StandardizeRowsSlope, result: Tensor, rows: RowBlock) -> QuadFormula:
    width, standard = result.width, _row_standard(op.x, op.epsilon, rows)
    slopes = rows.reduce(2, width, lambda quad: quad[op.dy])
    products = rows.reduce(3, width, lambda quad: quad[op.dy] * standard(quad)[0])

    def slope(quad: Quad) -> Any:
        value, inverse = standard(quad)
        return normalization.input_slope(quad[op.dy], value, slopes(quad) / width, products(quad) / width, inverse)

    return slope


def _column_standard(op: ops.Normalize, quad: Quad) -> tuple[Any, Any]:
    mean, variance = quad.statistics(op.moments) if op.moments else (quad[op.mean], quad[op.variance])
    inverse = normalization.inverse_deviation(variance, op.epsilon)
    return normalization.standardized(quad[op.x], mean, inverse), inverse


@prepare.register
def _normalize(op: ops.Normalize, result: Tensor, rows: RowBlock) -> QuadFormula:
    return lambda quad: _column_standard(op, quad)[0] * quad[op.gain] + quad[op.shift]


@prepare.register
def _normalize_backward(op: ops.NormalizeBackward, result: Tensor, rows: RowBlock) -> QuadFormula:
    def slope(quad: Quad) -> Any:
        standard, inverse = _column_standard(op.forward, quad)
        gain = quad[op.forward.gain] * inverse
        if op.sums is None:
            return gain * quad[op.dy]
        mean_product, mean_slope = (total / rows.step.real(rows.step.rows) for total in quad.statistics(op.sums))
        return normalization.input_slope(quad[op.dy], standard, mean_slope, mean_product, gain)

    return slope


def _scored_by_row(op: steps.Loss, loss: RowLoss, quad: Quad) -> tuple[Any, Any]:
    """Each of a row's threads takes the whole loss and keeps its own quad's slopes, so none waits for another."""
    step, slopes = quad.step, Variable(constant([0] * QUAD, quad.step.dtype))
    row = {name: quad.rows.matrix(x).at(quad.row, 0).data for name, x in (("output", op.x), ("y", op.targets)) if x}

    def add(column: Any, slope: Any) -> None:
        slopes.value += np.where(lanes(quad.column) == int32(column), slope, 0)

    value = loss.emit(lambda name, column: read(row[name], column), add, step.real(0))
    return np.where(lanes(quad.column) == 0, value, 0), slopes.value


@prepare.register
def _loss(op: steps.Loss, result: Tensor, rows: RowBlock) -> QuadFormula:
    step, objective = rows.step, op.objective

    def target(quad: Quad) -> Any:
        if op.targets:
            return quad[op.targets]
        return quad.one_hot(read(step.block.memory(step.traversal.targets, np.int32), quad.table_row))

    scored: Callable[[Quad], tuple[Any, Any]]
    # Each case gives a quad's shares of the loss, and their slopes.
    if isinstance(objective.formula, RowLoss):
        scored = functools.partial(_scored_by_row, op, objective.formula)
    elif objective.formula == "cross_entropy":
        terms = _softmax_terms(op.x, rows)

        def scored(quad: Quad) -> tuple[Any, Any]:
            shifted, total = terms(quad)
            return losses.cross_entropy(shifted - elementary.log(total), _probability(shifted, total), target(quad))
    else:

        def scored(quad: Quad) -> tuple[Any, Any]:
            formula = configured(
                losses.ELEMENTWISE_LOSSES[str(objective.formula)], list(map(step.real, objective.settings))
            )
            return formula(quad[op.x], target(quad))

    def slope(quad: Quad) -> Any:
        weight, entry = Variable(step.real(objective.output_weight)), quad.entry
        with when((weights := step.traversal.weights) != 0):
            weight.value *= np.where(entry < 0, 0, read(step.memory(weights), quad.table_row))
        shares, slopes = scored(quad)
        with when(quad.in_batch):
            step.tally(masked(shares, quad.column, result.width).reduce() * (weight.value * objective.reported))
        return slopes * (weight.value / step.real(step.rows))

    return slope


@prepare.register
def _output(op: steps.Output, result: Tensor, rows: RowBlock) -> QuadFormula:
    step = rows.step

    def hand_over(quad: Quad) -> Any:
        value, row = quad[op.x], step.memory(step.traversal.outputs) + quad.position * result.width
        for lane in range(QUAD):
            with when(quad.in_batch & (quad.column + lane < result.width)):
                row[quad.column + lane] = value[lane]
                with when(~(value[lane] == value[lane])):  # a NaN makes the loss NaN
                    step.tally(value[lane])
        return value

    return hand_over
