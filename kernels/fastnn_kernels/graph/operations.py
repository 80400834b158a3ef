"""The operations that layers are made of. Each has its gradient beside it, and then the operations that this needs."""

from dataclasses import dataclass

import numpy as np

from ..expressions.evaluation import Elementwise
from ..formulas import Formula, configured
from ..formulas.activations import ACTIVATIONS
from .encoding import Encoded, Encoding
from .tensors import Gradients, Graph, Mode, Operation, Parameter, Tensor


@dataclass(frozen=True)
class Linear(Operation):
    """x @ weights + bias."""

    x: Tensor
    weights: Parameter
    bias: Parameter | None = None

    takes_sparse = True

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield self.x, graph.add(LinearBackward(dy, self.weights))
        yield self.weights, graph.add(WeightGradient(dy, self.x))
        if self.bias:
            yield self.bias, graph.add(ColumnSums(dy))


@dataclass(frozen=True)
class EncodedLinear(Operation):
    """`Linear` on the inputs that the positions in x stand for."""

    x: Tensor
    encoding: Encoding
    weights: Parameter
    bias: Parameter | None = None

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    @property
    def rows_read(self) -> Parameter:
        return self.weights

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield self.weights, graph.add(EncodedGradient(dy, self.x, self))
        if self.bias:
            yield self.bias, graph.add(ColumnSums(dy))


@dataclass(frozen=True)
class EncodedGradient(Operation):
    """`WeightGradient` for that."""

    dy: Tensor
    x: Tensor
    forward: EncodedLinear


def linear(x: Tensor, weights: Parameter, bias: Parameter | None) -> Operation:
    return EncodedLinear(x.positions, x.encoding, weights, bias) if isinstance(x, Encoded) else Linear(x, weights, bias)


@dataclass(frozen=True)
class LinearBackward(Operation):
    """dy @ weights.T."""

    dy: Tensor
    weights: Parameter

    @property
    def width(self) -> int:
        return self.weights.shape[0]


@dataclass(frozen=True)
class WeightGradient(Operation):
    """x.T @ dy."""

    dy: Tensor
    x: Tensor


@dataclass(frozen=True)
class ColumnSums(Operation):
    x: Tensor


@dataclass(frozen=True)
class Activate(Operation):
    """A formula of `formulas.activations`, or a user's own, on each element."""

    x: Tensor
    formula: str | Elementwise
    settings: tuple[float, ...] = ()
    stream: int = 0  # keeps its noise apart from other layers'

    @property
    def function(self) -> Formula:
        """Without its settings."""
        return ACTIVATIONS[self.formula] if isinstance(self.formula, str) else self.formula

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        if self.formula != "threshold" or graph.mode == Mode.TRAINING:  # only training passes a slope through it
            yield self.x, graph.add(ActivateBackward(dy, y))

    def reach(self, graph: Graph) -> np.ndarray:
        with np.errstate(all="ignore"):
            return configured(self.function, self.settings)(graph.operations[self.x].reach(graph))[0]


@dataclass(frozen=True)
class ActivateBackward(Operation):
    """dy × the slope of the formula that gave y."""

    dy: Tensor
    y: Tensor


@dataclass(frozen=True)
class Softmax(Operation):
    x: Tensor

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield self.x, graph.add(SoftmaxBackward(dy, y))

    def reach(self, graph: Graph) -> np.ndarray:
        return np.linspace(0, 1)


@dataclass(frozen=True)
class SoftmaxBackward(Operation):
    dy: Tensor
    y: Tensor


@dataclass(frozen=True)
class Add(Operation):
    x: Tensor
    addend: Tensor

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield from ((self.x, dy), (self.addend, dy))


@dataclass(frozen=True)
class Rescale(Operation):
    """x × gain + shift, for each column."""

    x: Tensor
    gain: Parameter
    shift: Parameter | None = None

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield self.x, graph.add(Rescale(dy, self.gain))
        yield self.gain, graph.add(ColumnSums(graph.add(Multiply(dy, self.x))))
        if self.shift:
            yield self.shift, graph.add(ColumnSums(dy))


@dataclass(frozen=True)
class Multiply(Operation):
    x: Tensor
    factor: Tensor


@dataclass(frozen=True)
class StandardizeRows(Operation):
    """(x − mean) / √(variance + epsilon), with each row's own mean and variance."""

    x: Tensor
    epsilon: float

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        yield self.x, graph.add(StandardizeRowsBackward(dy, y))


@dataclass(frozen=True)
class StandardizeRowsBackward(Operation):
    dy: Tensor
    y: Tensor


@dataclass(frozen=True)
class Moments(Operation):
    """Two rows: each column's mean and variance over the batch."""

    x: Tensor

    spans_batch = True


@dataclass(frozen=True)
class Track(Operation):
    """Blends `moments` into debiased moving averages. `mass` is the total weight of the batches in those."""

    moments: Tensor
    mean: Parameter
    variance: Parameter
    mass: Parameter
    blend: float

    has_effect = True


@dataclass(frozen=True)
class Normalize(Operation):
    """gain × (x − mean) / √(variance + epsilon) + shift. The `moments` of x, if given, stand for those two."""

    x: Tensor
    moments: Tensor | None
    gain: Parameter
    shift: Parameter
    mean: Parameter
    variance: Parameter
    epsilon: float

    def gradient(self, graph: Graph, y: Tensor, dy: Tensor) -> Gradients:
        sums = self.moments and graph.add(NormalizeSums(dy, self.x, self.moments, self))
        yield self.x, graph.add(NormalizeBackward(dy, self.x, sums, self))
        if sums:
            yield from ((self.gain, graph.add(Row(sums, 0))), (self.shift, graph.add(Row(sums, 1))))


@dataclass(frozen=True)
class NormalizeSums(Operation):
    """Two rows: the gradients of the gain and of the shift."""

    dy: Tensor
    x: Tensor
    moments: Tensor
    forward: Normalize

    spans_batch = True


@dataclass(frozen=True)
class NormalizeBackward(Operation):
    """With `sums`, it also goes back through the moments."""

    dy: Tensor
    x: Tensor
    sums: Tensor | None
    forward: Normalize


@dataclass(frozen=True)
class Row(Operation):
    x: Tensor
    index: int
