"""Activations: a name, or an object where there are settings."""

from dataclasses import dataclass
from typing import TypeAlias

from fastnn_kernels.formulas import without_settings
from fastnn_kernels.formulas.activations import ACTIVATIONS
from fastnn_kernels.plan.stages import Elementwise, Softmax, Stage

from ._arguments import choice, number, settle

NAMES = (*without_settings(ACTIVATIONS), "leaky_relu", "softmax")


@dataclass(frozen=True)
class LeakyReLU:
    """z where it is positive, and `slope` × z elsewhere."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        settle(self, slope=number("slope", self.slope))


@dataclass(frozen=True)
class RandomizedReLU:
    """A leaky ReLU whose slope is drawn from [low, high) for each value in training, and is their mean after."""

    low: float = 1 / 8
    high: float = 1 / 3

    def __post_init__(self) -> None:
        settle(self, low=number("low", self.low), high=number("high", self.high, self.low))


ActivationLike: TypeAlias = str | LeakyReLU | RandomizedReLU


def checked(activation: ActivationLike, width: int | None = None) -> ActivationLike:
    if isinstance(activation, LeakyReLU | RandomizedReLU):
        return activation
    if choice("activation", activation, NAMES) == "softmax" and width == 1:
        raise ValueError('softmax over one unit is always 1; for two classes use "sigmoid", or two units')
    return activation


def stages(activation: ActivationLike, width: int, layer: int) -> list[Stage]:
    match checked(activation, width):
        case "identity":
            return []
        case "softmax":
            return [Softmax(width)]
        case "leaky_relu":
            return stages(LeakyReLU(), width, layer)
        case LeakyReLU(slope):
            return [Elementwise(width, "leaky_relu", (slope,))]
        case RandomizedReLU(low, high):
            return [Elementwise(width, "randomized_relu", (low, high), layer)]
        case name:
            return [Elementwise(width, name)]
