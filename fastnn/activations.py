"""Activations: a name, an object where there are settings, or a NumPy function."""

from collections.abc import Callable
from typing import Any, TypeAlias

from fastnn_kernels.expressions.activations import BUILT_IN, built_in
from fastnn_kernels.expressions.evaluation import Elementwise
from fastnn_kernels.formulas import without_settings
from fastnn_kernels.formulas.activations import ACTIVATIONS
from fastnn_kernels.graph.operations import Activate, Softmax
from fastnn_kernels.graph.tensors import Mode, Tensor

from ._architecture import Scope
from ._arguments import choice, description, number, settle
from .functions import Function, as_function

NAMES = (*without_settings(ACTIVATIONS), "leaky_relu", "softmax", *BUILT_IN)


@description
class LeakyReLU:
    """z where it is positive, and `slope` × z elsewhere."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        settle(self, slope=number("slope", self.slope))


@description
class RandomizedReLU:
    """A leaky ReLU whose slope is drawn from [low, high) for each value in training, and is their mean after."""

    low: float = 1 / 8
    high: float = 1 / 3

    def __post_init__(self) -> None:
        settle(self, low=number("low", self.low), high=number("high", self.high, self.low))


ActivationLike: TypeAlias = str | LeakyReLU | RandomizedReLU | Function | Callable[[Any], Any]


def checked(activation: ActivationLike, width: int | None = None) -> ActivationLike:
    if isinstance(activation, LeakyReLU | RandomizedReLU):
        return activation
    if isinstance(activation, Function) or callable(activation):
        return as_function(activation, is_loss=False)
    if choice("activation", activation, NAMES) == "softmax" and width == 1:
        raise ValueError('softmax over one unit is always 1; for two classes use "sigmoid", or two units')
    return activation


def applied(activation: ActivationLike, x: Tensor, scope: Scope) -> Tensor:
    match checked(activation, x.width):
        case "identity":
            return x
        case "softmax":
            return scope(Softmax(x))
        case "leaky_relu":
            return applied(LeakyReLU(), x, scope)
        case LeakyReLU(slope):
            return scope(Activate(x, "leaky_relu", (slope,)))
        case RandomizedReLU(low, high) if scope.mode == Mode.TRAINING:
            return scope(Activate(x, "randomized_relu", (low, high), scope.stream))
        case RandomizedReLU(low, high):
            return applied(LeakyReLU((low + high) / 2), x, scope)
        case Function() as function:
            return scope(Activate(x, Elementwise(function.expression)))
        case str(name) if name in BUILT_IN:
            return scope(Activate(x, Elementwise(built_in(name))))
        case name:
            return scope(Activate(x, str(name)))
