"""Tensors, parameters, and the graph of operations between them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, TypeAlias

import numpy as np

from .layout import Layout


@dataclass(frozen=True)
class Tensor:
    """An operation's result. It has a row for each row of the batch, unless the operation sums over them."""

    name: str
    width: int


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]  # (inputs, units) or (units,)
    rate: float = 1.0  # multiplies the learning rate; 0 if it is frozen
    decays: bool = False  # whether weight decay and the penalties apply to it
    l1: float = 0.0
    l2: float = 0.0


Gradients: TypeAlias = Iterator[tuple[Tensor | Parameter, Tensor]]


@dataclass(frozen=True)
class Operation:
    """Its fields are its operands and its settings."""

    has_effect: ClassVar[bool] = False  # so it stays in a graph though nothing reads its result
    spans_batch: ClassVar[bool] = False  # so what reads its result waits for every row of the batch
    takes_sparse: ClassVar[bool] = False

    @property
    def inputs(self) -> list[Tensor]:
        return [operand for operand in vars(self).values() if isinstance(operand, Tensor)]

    @property
    def width(self) -> int:
        return self.inputs[0].width

    @property
    def rows_read(self) -> Parameter | None:
        """Weights that it looks rows up in, and that must therefore lie by rows."""
        return None

    def gradient(self, graph: "Graph", y: Tensor, dy: Tensor) -> Gradients:
        """Adds the way back to `graph`: from the loss's gradient by the result `y`, to that by each operand."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient")

    def reach(self, graph: "Graph") -> np.ndarray:
        """Values that the result can take, among them its least and its greatest."""
        return np.concatenate([[-1e300, 1e300], np.sinh(np.linspace(-12, 12, 4801))])


@dataclass(frozen=True)
class Source(Operation):
    columns: int

    @property
    def width(self) -> int:
        return self.columns

    def gradient(self, graph: "Graph", y: Tensor, dy: Tensor) -> Gradients:
        yield from ()


class Features(Source):
    """The batch's rows of X, converted and scaled."""


class Mode(Enum):
    INFERENCE = auto()
    TRAINING = auto()
    CALIBRATION = auto()  # inference in which batch norm takes its statistics afresh from all the rows


class Graph:
    """Operations by their results, in an order in which they can run. It is not changed once it is in use."""

    def __init__(self, inputs: int, dtype: np.dtype, mode: Mode) -> None:
        self.dtype, self.mode = dtype, mode
        self.operations: dict[Tensor, Operation] = {}
        self.parameters: list[Parameter] = []
        self.features = self.output = self.add(Features(inputs))

    def add(self, operation: Operation) -> Tensor:
        result = Tensor(f"{type(operation).__name__}{len(self.operations)}", operation.width)
        self.operations[result] = operation
        return result

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout({parameter.name: parameter.shape for parameter in self.parameters}, self.dtype, self.looked_up)

    @functools.cached_property
    def looked_up(self) -> set[str]:
        return {weights.name for operation in self.operations.values() if (weights := operation.rows_read)}

    @property
    def logits(self) -> Tensor:
        """What the last activation is applied to."""
        return self.operations[self.output].inputs[0]

    @functools.cached_property
    def spans_batch(self) -> bool:
        return any(operation.spans_batch for operation in self.operations.values())

    def copy(self) -> "Graph":
        other = Graph(self.features.width, self.dtype, self.mode)
        other.operations, other.parameters, other.output = dict(self.operations), self.parameters, self.output
        other.layout = self.layout
        return other

    def pruned(self) -> "Graph":
        """A copy without the operations that no effect depends on."""
        needed = set[Tensor]()
        for result, operation in reversed(self.operations.items()):
            if operation.has_effect or result in needed:
                needed.update([result, *operation.inputs])
        other = self.copy()
        other.operations = {result: operation for result, operation in self.operations.items() if result in needed}
        return other
