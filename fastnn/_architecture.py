"""From layers to graphs. An architecture holds no numbers, so all the networks of one shape share it."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastnn_kernels.formulas import operand_names
from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.encoding import Encoding
from fastnn_kernels.graph.tensors import Graph, Mode, Operation, Parameter, Tensor

KEPT_ARCHITECTURES = 128
UNBOUNDED = 1e100

Start = float | Callable[[np.random.Generator, int, int], np.ndarray]  # a value, or a draw of (inputs, units)


class Layer:
    """A frozen description. It says once, in `forward`, what its parameters are and what it computes."""

    scales: ClassVar[str | None] = None  # for a scaler, "inputs" or "targets"
    encodes: ClassVar[bool] = False

    @property
    def needs_batches(self) -> bool:
        """Whether it cannot train on one row, so that a trainer can say so before it knows the model's width."""
        return False

    def forward(self, x: Tensor, scope: "Scope") -> Tensor:
        raise NotImplementedError

    def thawed(self, trainable: bool) -> "Layer":
        """The same layer, which learns or does not."""
        return dataclasses.replace(self, trainable=trainable) if hasattr(self, "trainable") else self  # type: ignore[type-var]

    def ending(self, earlier: str) -> str:
        """What a model ends in with this layer last, if it ended in `earlier` without it."""
        return type(self).__name__

    def revised(self, old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The unlisted parameters that change, and their values, when the user sets the others."""
        return {}


class Declared(NamedTuple):
    parameter: Parameter
    start: Start
    listed: bool  # by `get_weights`
    signed: bool  # whether it can be negative


class Scope:
    """One layer's place in a graph. `path` is its position in the model, and then in the layers that hold it."""

    def __init__(
        self, graph: Graph, layer: Layer, path: tuple[int, ...], scopes: list["Scope"], encoding: Encoding | None = None
    ) -> None:
        self.encoding = encoding
        self.graph, self.layer, self.path, self._scopes = graph, layer, path, scopes
        self.name, self.mode = ".".join(map(str, path)), graph.mode
        self.stream = path[0] if len(path) == 1 else zlib.crc32(self.name.encode()) >> 1  # of its noise
        self.declared: dict[str, Declared] = {}
        scopes.append(self)

    def __call__(self, operation: Operation) -> Tensor:
        return self.graph.add(operation)

    def parameter(
        self, name: str, *shape: int, start: Start = 0, listed: bool = True, signed: bool = True, **group: Any
    ) -> Parameter:
        """It is learned if an operation gives it a gradient. `group` has its rate, decay and penalties."""
        parameter = Parameter(f"{self.name}.{name}", shape, **group)
        self.declared[name] = Declared(parameter, start, listed, signed)
        self.graph.parameters.append(parameter)
        return parameter

    def through(self, layers: Iterable[Layer], x: Tensor) -> Tensor:
        for index, layer in enumerate(layers):
            x = layer.forward(x, Scope(self.graph, layer, (*self.path, index), self._scopes))
        return x


class Architecture:
    """With an `encoding`, its inputs are the cells of an encoded row."""

    def __init__(
        self, layers: tuple[Layer, ...], inputs: int, dtype: np.dtype, encoding: Encoding | None = None
    ) -> None:
        self.encoding, self.encodes = encoding, layers[0].encodes
        if self.encodes and len(layers) == 1:
            raise ValueError("Encode needs a Dense layer after it")
        self.layers, self.inputs, self.dtype = layers, inputs, dtype
        self.inference, self.taps, self.scopes = self._trace(Mode.INFERENCE)
        self.training, self.layout = self._trace(Mode.TRAINING)[0], self.inference.layout
        self.calibration = self._trace(Mode.CALIBRATION)[0] if self.training.spans_batch else None
        self.outputs = self.inference.output.width
        self.declared = {item.parameter.name: item for scope in self.scopes for item in scope.declared.values()}
        self.listed = [name for name, item in self.declared.items() if item.listed]  # in `get_weights`'s order
        self.scalers: dict[str, int] = {layer.scales: index for index, layer in enumerate(layers) if layer.scales}

    def _trace(self, mode: Mode) -> tuple[Graph, list[Tensor], list[Scope]]:
        """The graph, each layer's output in it, and every layer's scope, depth first."""
        graph, taps, scopes = Graph(self.inputs, self.dtype, mode), list[Tensor](), list[Scope]()
        for index, layer in enumerate(self.layers):
            graph.output = layer.forward(graph.output, Scope(graph, layer, (index,), scopes, self.encoding))
            taps.append(graph.output)
        return graph, taps, scopes

    @functools.cached_property
    def takes_sparse(self) -> bool:
        graph = self.training
        readers = [operation for operation in graph.operations.values() if graph.features in operation.inputs]
        return "inputs" not in self.scalers and len(readers) == 1 and readers[0].takes_sparse

    @functools.cached_property
    def tracked(self) -> list[str]:
        """The parameters that a training pass changes by itself."""
        tracks = (op for op in self.training.operations.values() if isinstance(op, ops.Track))
        return [parameter.name for op in tracks for parameter in (op.mean, op.variance, op.mass)]

    @functools.cached_property
    def is_noisy(self) -> bool:
        activations = (op for op in self.training.operations.values() if isinstance(op, ops.Activate))
        return any(isinstance(op.formula, str) and "noise" in operand_names(op.function) for op in activations)

    @functools.cached_property
    def reach(self) -> tuple[float, float]:
        """The least and the greatest output, before any target scaling."""
        values = self.inference.operations[self.inference.output].reach(self.inference)
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        return low if low > -UNBOUNDED else -np.inf, high if high < UNBOUNDED else np.inf


architecture_of = functools.lru_cache(KEPT_ARCHITECTURES)(Architecture)
