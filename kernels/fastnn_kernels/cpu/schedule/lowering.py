"""Each operation of a graph as instructions, with the scratch that they need."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...formulas.activations import ACTIVATIONS
from ...formulas.losses import ELEMENTWISE_LOSSES
from ...graph import operations as ops
from ...graph import steps
from ...graph.layout import suits_dots
from ...graph.tensors import Features, Graph, Operation, Parameter, Tensor
from .instructions import BARRIER, NONE, Finish, Instruction, Opcode, Operand, ParameterGroup, StatisticsRow, padded

FEW_ROWS = 8  # that do not pay for transposing the weights
PRODUCTS = (Opcode.PRODUCT, Opcode.DOTS, Opcode.SPARSE_PRODUCT, Opcode.ENCODED_PRODUCT)


class Scratch:
    """The working memory of a program, as it is handed out. Positions count elements, and none is 0."""

    def __init__(self, stride: Callable[[int], int]) -> None:
        self.stride = stride  # of a row of so many columns
        self.one = stride(1)  # where whoever runs the program puts 1.0
        self.size = 2 * self.one
        self.given = 0  # where the caller puts a gradient, if the program takes one

    def take(self, size: int) -> int:
        self.size += size
        return self.size - size

    def matrix(self, rows: int, columns: int) -> Operand:
        stride = self.stride(columns)
        return Operand(self.take(rows * stride), stride)


class Lowering:
    """A graph's instructions: the `passes` over a chunk's rows, and those that close the batch."""

    def __init__(self, graph: Graph, scratch: Scratch, chunk_rows: int, sparse: bool) -> None:
        self.graph, self.scratch, self.chunk_rows, self.sparse = graph, scratch, chunk_rows, sparse
        self.passes, self.closing = list[Instruction](), list[Instruction]()
        self.buffers: dict[Tensor | None, Operand] = {None: NONE}
        self.factors: dict[Tensor, tuple[Operand, Operand]] = {}  # of gradients, which are not stored
        self.encoded: dict[Tensor, Instruction] = {}  # the gradient of a first layer that reads positions
        self._writers: dict[Tensor, int] = {}
        self._readers = Counter(tensor for operation in graph.operations.values() for tensor in operation.inputs)
        for result, operation in graph.operations.items():
            _lower(operation, result, self)

    def emit(self, code: Opcode, result: Tensor, source: Tensor | None, over: bool = False, **fields: Any) -> None:
        """`over` lets it write over its source, if nothing else reads that."""
        in_place = over and source is not None and self._readers[source] == 1
        self.buffers[result] = self.buffers[source] if in_place else self.matrix(result.width)
        self._writers[result] = len(self.passes)
        self.passes.append(
            Instruction(code, result.width, source=self.buffers[source], target=self.buffers[result], **fields)
        )

    def fuse(self, result: Tensor, source: Tensor, **finish: Any) -> bool:
        """Has the product that makes `source` finish it into `result` in the registers, if it can."""
        writer = self.writer(source)
        if fuses := self._readers[source] == 1 and writer.code in PRODUCTS and writer.finish == Finish.NOTHING:
            self.amend(source, **finish)
            self.buffers[result], self._writers[result] = self.buffers[source], self._writers[source]
        return fuses

    def writer(self, tensor: Tensor) -> Instruction:
        return self.passes[self._writers[tensor]]

    def amend(self, tensor: Tensor, **fields: Any) -> None:
        self.passes[self._writers[tensor]] = self.writer(tensor)._replace(**fields)

    def matrix(self, width: int) -> Operand:
        return self.scratch.matrix(self.chunk_rows, width)

    def place(self, first: Parameter, *others: Parameter) -> Operand:
        """Where a parameter lies. A kernel that takes several finds the `others` in the rows after it."""
        segments = self.graph.layout.segments
        place = Operand(segments[first.name].start, segments[first.name].stride)
        assert all(segments[other.name].start == place.row(row).start for row, other in enumerate(others, 1))
        return place

    def repeated(self, vector: Parameter | None) -> Operand:
        return self.place(vector)._replace(stride=0) if vector else NONE

    def is_transposed(self, weights: Parameter) -> bool:
        return self.graph.layout.segments[weights.name].transposed

    def on_parameter(self, code: Opcode, parameter: Parameter) -> Instruction:
        segment = self.graph.layout.segments[parameter.name]
        group = ParameterGroup(parameter.rate, parameter.decays, parameter.l1, parameter.l2)
        return Instruction(code, segment.columns, segment.rows, weights=self.place(parameter), group=group)


@functools.singledispatch
def _lower(operation: Operation, y: Tensor, into: Lowering) -> None:
    raise NotImplementedError(f"there is no kernel for {type(operation).__name__}")


@_lower.register
def _features(operation: Features, y: Tensor, into: Lowering) -> None:
    if into.sparse:
        into.buffers[y] = NONE  # the first product reads the user's own rows
    else:
        into.emit(Opcode.GATHER_FEATURES, y, None)


@_lower.register
def _targets(operation: steps.Targets, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.GATHER_TARGETS, y, None)


@_lower.register
def _one_hot(operation: steps.OneHot, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.SELECT, y, None)


@_lower.register
def _output(operation: steps.Output, y: Tensor, into: Lowering) -> None:
    into.passes.append(Instruction(Opcode.SCATTER, y.width, source=into.buffers[operation.x]))


@_lower.register
def _linear(operation: ops.Linear, y: Tensor, into: Lowering) -> None:
    x, transposed = operation.x, into.is_transposed(operation.weights)
    code = Opcode.SPARSE_PRODUCT if into.buffers[x] == NONE else Opcode.DOTS if transposed else Opcode.PRODUCT
    weights, bias = into.place(operation.weights), into.repeated(operation.bias)
    into.emit(code, y, x, depth=x.width, transposed=transposed, weights=weights, bias=bias)


@_lower.register
def _encoded_linear(operation: ops.EncodedLinear, y: Tensor, into: Lowering) -> None:
    encoding = operation.encoding
    table = into.scratch.matrix(encoding.table_rows, y.width)
    cells: dict[str, Any] = {
        "depth": encoding.cells,
        "position": encoding.ramps,
        "encoding": encoding,
        "statistics": table,
    }
    sums = Instruction(Opcode.RUNNING_SUMS, y.width, weights=into.place(operation.weights), **cells)
    into.passes += [BARRIER, sums, BARRIER]  # every member reads all of the table
    into.emit(Opcode.ENCODED_PRODUCT, y, operation.x, bias=into.repeated(operation.bias), **cells)


@_lower.register
def _encoded_gradient(operation: ops.EncodedGradient, y: Tensor, into: Lowering) -> None:
    product = next(op for op in into.passes if op.code == Opcode.ENCODED_PRODUCT)
    into.encoded[y] = product._replace(code=Opcode.ENCODED_GRADIENT, deltas=into.buffers[operation.dy])


@_lower.register
def _linear_backward(operation: ops.LinearBackward, y: Tensor, into: Lowering) -> None:
    dy, transposed = operation.dy, not into.is_transposed(operation.weights)
    few = into.chunk_rows <= FEW_ROWS or suits_dots(dy.width, y.width, into.graph.dtype)
    code = Opcode.DOTS if transposed and few else Opcode.PRODUCT
    into.emit(code, y, dy, depth=dy.width, transposed=transposed, weights=into.place(operation.weights))


@_lower.register
def _weight_gradient(operation: ops.WeightGradient, y: Tensor, into: Lowering) -> None:
    into.factors[y] = into.buffers[operation.x], into.buffers[operation.dy]


@_lower.register
def _column_sums(operation: ops.ColumnSums, y: Tensor, into: Lowering) -> None:
    into.factors[y] = Operand(into.scratch.one), into.buffers[operation.x]


@_lower.register
def _activate(operation: ops.Activate, y: Tensor, into: Lowering) -> None:
    if not isinstance(operation.formula, str):
        into.emit(Opcode.CALL, y, operation.x, True, function=operation.formula)
    elif not (operation.formula == "relu" and into.fuse(y, operation.x, finish=Finish.RECTIFY)):
        formula, settings = list(ACTIVATIONS).index(operation.formula), padded(operation.settings)
        into.emit(Opcode.ACTIVATE, y, operation.x, True, formula=formula, settings=settings, stream=operation.stream)


@_lower.register
def _activate_backward(operation: ops.ActivateBackward, y: Tensor, into: Lowering) -> None:
    forward = into.writer(operation.y)
    if forward.finish == Finish.RECTIFY or forward.formula == list(ACTIVATIONS).index("relu"):
        finish, slopes = Finish.MASK, forward.target
    else:
        finish, slopes = Finish.MULTIPLY, into.matrix(y.width)
        into.amend(operation.y, slopes=slopes)
    if not into.fuse(y, operation.dy, finish=finish, slopes=slopes):
        into.emit(Opcode.FINISH, y, operation.dy, True, finish=finish, slopes=slopes)


@_lower.register
def _softmax(operation: ops.Softmax, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.SOFTMAX, y, operation.x)


@_lower.register
def _softmax_backward(operation: ops.SoftmaxBackward, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.SOFTMAX_BACKWARD, y, operation.y, deltas=into.buffers[operation.dy])


@_lower.register
def _add(operation: ops.Add, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.ADD, y, operation.addend, True, deltas=into.buffers[operation.x])


@_lower.register
def _rescale(operation: ops.Rescale, y: Tensor, into: Lowering) -> None:
    gain, shift = into.repeated(operation.gain), into.repeated(operation.shift)
    into.emit(Opcode.RESCALE, y, operation.x, True, weights=gain, bias=shift)


@_lower.register
def _multiply(operation: ops.Multiply, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.FINISH, y, operation.x, finish=Finish.MULTIPLY, slopes=into.buffers[operation.factor])


@_lower.register
def _standardize_rows(operation: ops.StandardizeRows, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.STANDARDIZE, y, operation.x, True, slopes=into.matrix(1), settings=padded((operation.epsilon,)))


@_lower.register
def _standardize_rows_backward(operation: ops.StandardizeRowsBackward, y: Tensor, into: Lowering) -> None:
    inverses = into.writer(operation.y).slopes
    into.emit(Opcode.STANDARDIZE_BACKWARD, y, operation.y, deltas=into.buffers[operation.dy], slopes=inverses)


@_lower.register
def _moments(operation: ops.Moments, y: Tensor, into: Lowering) -> None:
    into.buffers[y] = statistics = into.scratch.matrix(len(StatisticsRow), y.width)
    into.passes.append(Instruction(Opcode.MOMENTS, y.width, source=into.buffers[operation.x], statistics=statistics))


@_lower.register
def _track(operation: ops.Track, y: Tensor, into: Lowering) -> None:
    running = into.place(operation.mean, operation.variance, operation.mass)
    track = Instruction(Opcode.TRACK, y.width, weights=running, statistics=into.buffers[operation.moments])
    into.closing.append(track._replace(settings=padded((operation.blend,))))


def _operands(operation: ops.Normalize, into: Lowering) -> dict[str, Any]:
    weights = into.place(operation.gain, operation.shift, operation.mean, operation.variance)
    return {"weights": weights, "statistics": into.buffers[operation.moments], "settings": padded((operation.epsilon,))}


@_lower.register
def _normalize(operation: ops.Normalize, y: Tensor, into: Lowering) -> None:
    into.emit(Opcode.NORMALIZE, y, operation.x, **_operands(operation, into))


@_lower.register
def _normalize_sums(operation: ops.NormalizeSums, y: Tensor, into: Lowering) -> None:
    into.buffers[y] = into.buffers[operation.moments].row(StatisticsRow.GAIN_GRADIENT)
    sums = Instruction(Opcode.NORM_GRADIENT, y.width, **_operands(operation.forward, into))
    into.passes.append(sums._replace(source=into.buffers[operation.x], deltas=into.buffers[operation.dy]))


@_lower.register
def _normalize_backward(operation: ops.NormalizeBackward, y: Tensor, into: Lowering) -> None:
    operands = _operands(operation.forward, into)
    into.emit(Opcode.NORMALIZE_BACKWARD, y, operation.x, deltas=into.buffers[operation.dy], **operands)


@_lower.register
def _row(operation: ops.Row, y: Tensor, into: Lowering) -> None:
    into.buffers[y] = into.buffers[operation.x].row(operation.index)


@_lower.register
def _loss(operation: steps.Loss, y: Tensor, into: Lowering) -> None:
    name, settings, _, output_weight, reported = operation.objective
    into.emit(Opcode.CROSS_ENTROPY, y, operation.x, output_weight=output_weight, reported=reported)
    into.amend(y, deltas=into.buffers[y], target=into.buffers[operation.targets])
    if not isinstance(name, str):
        into.amend(y, code=Opcode.CALL, function=name)
    elif name in ELEMENTWISE_LOSSES:
        into.amend(y, code=Opcode.LOSS, formula=list(ELEMENTWISE_LOSSES).index(name), settings=padded(settings))


@_lower.register
def _given(operation: steps.Given, y: Tensor, into: Lowering) -> None:
    into.scratch.given = into.scratch.given or into.scratch.take(into.graph.layout.size)
    place = into.place(operation.parameter)
    into.buffers[y] = place._replace(start=into.scratch.given + place.start)


@_lower.register
def _penalize(operation: steps.Penalize, y: Tensor, into: Lowering) -> None:
    into.closing.append(into.on_parameter(Opcode.PENALIZE, operation.parameter))


@_lower.register
def _update(operation: steps.Update, y: Tensor, into: Lowering) -> None:
    update = into.on_parameter(Opcode.UPDATE, operation.parameter)
    if operation.slope in into.encoded:
        into.closing += [into.encoded[operation.slope]._replace(weights=update.weights), update]
    elif operation.slope in into.factors:
        left, right = into.factors[operation.slope][:: -1 if into.is_transposed(operation.parameter) else 1]
        into.closing.append(update._replace(code=Opcode.LEARN, source=left, deltas=right))
    else:
        into.closing.append(update._replace(deltas=into.buffers[operation.slope]))
