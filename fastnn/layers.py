"""Layers: frozen descriptions. Their weights live in the model."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from fastnn_kernels.plan.layout import NormRow
from fastnn_kernels.plan.stages import Affine, Elementwise, Normalization, Stage

from . import activations
from ._arguments import choice, count, flag, number, settle
from .activations import ActivationLike
from .initializers import INITIALIZERS

SMALLEST_EPSILON = 1e-30  # float32 must not flush it to zero


class Layer:
    names: ClassVar[tuple[str, ...]] = ()  # of its arrays, in saved files

    def stages(self, inputs: int, index: int) -> list[Stage]:
        """What a backend computes for this layer, at position `index` in its model."""
        return []

    def initialize(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        """Gives the layer's arrays, which are zero, their starting values."""


@dataclass(frozen=True)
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

    names = ("weights", "bias")

    def __post_init__(self) -> None:
        settle(
            self,
            units=count("units", self.units),
            activation=activations.checked(self.activation, self.units),
            bias=flag("bias", self.bias),
            init=choice("initializer", self.init, INITIALIZERS),
            l1=number("l1", self.l1, 0),
            l2=number("l2", self.l2, 0),
            trainable=flag("trainable", self.trainable),
        )

    def stages(self, inputs: int, index: int) -> list[Stage]:
        affine = Affine(inputs, self.units, self.bias, self.l1, self.l2, self.trainable)
        return [affine, *activations.stages(self.activation, self.units, index)]

    def initialize(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        arrays[0][...] = INITIALIZERS[self.init](rng, *arrays[0].shape)


@dataclass(frozen=True)
class Activation(Layer):
    """An activation on its own, as after a `BatchNorm`."""

    name: ActivationLike

    def __post_init__(self) -> None:
        activations.checked(self.name)

    def stages(self, inputs: int, index: int) -> list[Stage]:
        return activations.stages(self.name, inputs, index)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and divides the rest by 1 − rate."""

    rate: float

    def __post_init__(self) -> None:
        settle(self, rate=number("rate", self.rate, 0, 1))

    def stages(self, inputs: int, index: int) -> list[Stage]:
        return [Elementwise(inputs, "dropout", (self.rate,), index)] if self.rate else []


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """gain × (x − mean) / √(variance + epsilon) + shift, for each column.

    Training uses the batch's mean and variance, and prediction their moving averages. Those are
    debiased, so they are right from the first step.
    """

    momentum: float = 0.99
    epsilon: float = 1e-3

    names = tuple(row.name.lower() for row in NormRow)

    def __post_init__(self) -> None:
        settle(
            self,
            momentum=number("momentum", self.momentum, 0, 1),
            epsilon=number("epsilon", self.epsilon, SMALLEST_EPSILON),
        )

    def stages(self, inputs: int, index: int) -> list[Stage]:
        return [Normalization(inputs, self.momentum, self.epsilon)]

    def initialize(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        arrays[NormRow.GAIN][...] = arrays[NormRow.VARIANCE][...] = 1
