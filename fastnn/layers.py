"""Layers: frozen descriptions. Their weights live in the model."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.encoding import Encoded
from fastnn_kernels.graph.tensors import Mode, Tensor

from . import activations
from ._architecture import Layer, Scope
from ._arguments import SMALLEST_EPSILON, choice, count, description, flag, number, optional_count, settle
from ._initializers import INITIALIZERS, KERAS_NAMES
from .activations import ActivationLike


@description
class Dense(Layer):
    """activation(x @ W + b), with W of shape (inputs, units).

    `l1` and `l2` add l1·Σ|W| + l2·ΣW² to the loss. A layer that is not `trainable` keeps its weights.
    """

    units: int
    activation: ActivationLike = "identity"
    _: KW_ONLY
    bias: bool = True
    init: str = "glorot_uniform"
    l1: float = 0.0
    l2: float = 0.0
    trainable: bool = True

    def __post_init__(self) -> None:
        settle(
            self,
            units=count("units", self.units),
            activation=activations.checked(self.activation, self.units),
            bias=flag("bias", self.bias),
            init=choice("initializer", self.init, INITIALIZERS, KERAS_NAMES),
            l1=number("l1", self.l1, 0),
            l2=number("l2", self.l2, 0),
            trainable=flag("trainable", self.trainable),
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        rate, start = float(self.trainable), INITIALIZERS[self.init]
        weights = scope.parameter(
            "weights", x.width, self.units, start=start, rate=rate, decays=True, l1=self.l1, l2=self.l2
        )
        bias = scope.parameter("bias", self.units, rate=rate) if self.bias else None
        return activations.applied(self.activation, scope(ops.linear(x, weights, bias)), scope)

    def ending(self, earlier: str) -> str:
        return str(self.activation)


MOST_BINS = 1024


@description
class Encode(Layer):
    """Takes a raw table: numbers, text, categories, dates and gaps. It goes first, and a `Dense` follows it.

    A number is cut into at most `bins` bins at its quantiles; by default 16 to 64, by the number of rows.
    Text has an input for each level with 5 rows or more. Like a scaler, it keeps what its first fit learns.
    """

    bins: int | None = None

    encodes = True

    def __post_init__(self) -> None:
        settle(self, bins=optional_count("bins", self.bins))
        if (self.bins or 0) > MOST_BINS:
            raise ValueError(f"bins must be at most {MOST_BINS}, not {self.bins}")

    def bins_for(self, rows: int) -> int:
        return self.bins or int(np.clip(rows**0.5 / 4, 16, 64))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return Encoded("Encoded", scope.encoding.inputs, x, scope.encoding) if scope.encoding else x


@description
class Activation(Layer):
    """An activation on its own, as after a `BatchNorm`."""

    name: ActivationLike

    def __post_init__(self) -> None:
        settle(self, name=activations.checked(self.name))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return activations.applied(self.name, x, scope)

    def ending(self, earlier: str) -> str:
        return earlier if self.name == "identity" else str(self.name)


@description
class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and divides the rest by 1 − rate."""

    rate: float

    def __post_init__(self) -> None:
        settle(self, rate=number("rate", self.rate, 0, 1))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        drops = self.rate and scope.mode == Mode.TRAINING
        return scope(ops.Activate(x, "dropout", (self.rate,), scope.stream)) if drops else x

    def ending(self, earlier: str) -> str:
        return "Dropout" if self.rate else earlier


@description
class BatchNorm(Layer):
    """gain × (x − mean) / √(variance + epsilon) + shift, for each column.

    Training uses the batch's mean and variance. For prediction, `fit` takes them from all its training
    rows, and `step` keeps moving averages. Those are debiased, so they are right from the first step.
    One that is not `trainable` keeps its statistics too, and uses them in training.
    """

    _: KW_ONLY
    momentum: float = 0.99
    epsilon: float = 1e-3
    trainable: bool = True

    def __post_init__(self) -> None:
        settle(
            self,
            momentum=number("momentum", self.momentum, 0, 1),
            epsilon=number("epsilon", self.epsilon, SMALLEST_EPSILON),
            trainable=flag("trainable", self.trainable),
        )

    @property
    def needs_batches(self) -> bool:
        return self.trainable

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        parameter = functools.partial(scope.parameter, rate=float(self.trainable))
        gain, shift = parameter("gain", x.width, start=1), parameter("shift", x.width)
        mean, variance = parameter("mean", x.width), parameter("variance", x.width, start=1, signed=False)
        mass = parameter("mass", x.width, listed=False, signed=False)
        moments = scope(ops.Moments(x)) if self.trainable and scope.mode != Mode.INFERENCE else None
        if moments:
            scope(ops.Track(moments, mean, variance, mass, 1 - self.momentum if scope.mode == Mode.TRAINING else 1))
        return scope(ops.Normalize(x, moments, gain, shift, mean, variance, self.epsilon))

    def revised(self, old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> dict[str, Any]:
        # Statistics from elsewhere count as settled, so that the next batch does not replace them.
        return {} if all(np.array_equal(old[name], new[name]) for name in ("mean", "variance")) else {"mass": 1}


@description
class LayerNorm(Layer):
    """gain × (x − mean) / √(variance + epsilon) + shift, with each row's own mean and variance."""

    _: KW_ONLY
    epsilon: float = 1e-3
    trainable: bool = True

    def __post_init__(self) -> None:
        settle(
            self, epsilon=number("epsilon", self.epsilon, SMALLEST_EPSILON), trainable=flag("trainable", self.trainable)
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if x.width == 1:
            raise ValueError(f"layer {scope.name} is a LayerNorm over one unit, which would always give its shift")
        parameter = functools.partial(scope.parameter, rate=float(self.trainable))
        gain, shift = parameter("gain", x.width, start=1), parameter("shift", x.width)
        return scope(ops.Rescale(scope(ops.StandardizeRows(x, self.epsilon)), gain, shift))


@description
class Residual(Layer):
    """x + layers(x). The layers must end as wide as x is, and may hold other `Residual`s."""

    layers: Iterable[Layer]

    def __post_init__(self) -> None:
        settle(self, layers=listed(self.layers))
        if not self.layers or any(layer.scales or layer.encodes for layer in self.layers):
            raise ValueError("a Residual holds one layer or more, and no scaler or Encode")

    @property
    def needs_batches(self) -> bool:
        return any(layer.needs_batches for layer in self.layers)

    def thawed(self, trainable: bool) -> Layer:
        return Residual([layer.thawed(trainable) for layer in self.layers])

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if (y := scope.through(self.layers, x)).width != x.width:
            raise ValueError(f"layer {scope.name} is a Residual on {x.width} units, but its layers end in {y.width}")
        return scope(ops.Add(x, y))


def listed(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    if isinstance(layers, Layer):
        raise TypeError(f"layers must be a list, such as [{layers!r}]")
    for layer in (layers := tuple(layers)):
        if not isinstance(layer, Layer):
            raise TypeError(f"{layer!r} is not a layer, such as fastnn.Dense(10)")
    return layers
