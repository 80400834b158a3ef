"""Optimizers: frozen descriptions. Their moments live in the trainer."""

from dataclasses import field
from typing import ClassVar, TypeAlias

from fastnn_kernels.graph.steps import Rule

from . import schedules
from ._arguments import SMALLEST_EPSILON, choice, count, description, flag, number, settle
from .schedules import Rate


@description
class Optimizer:
    """Each step first multiplies the dense layers' weights, not their biases, by 1 − rate × `weight_decay`.

    A gradient whose norm over all the parameters is above `clip_norm` is scaled down to it.
    """

    learning_rate: Rate
    weight_decay: float = field(default=0.0, kw_only=True)
    clip_norm: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        settle(
            self,
            learning_rate=schedules.checked(self.learning_rate),
            weight_decay=number("weight_decay", self.weight_decay, 0),
            clip_norm=None if self.clip_norm is None else number("clip_norm", self.clip_norm, SMALLEST_EPSILON),
        )

    def rule(self) -> Rule:
        return self._formula()._replace(weight_decay=self.weight_decay, clip_norm=self.clip_norm or 0.0)

    def _formula(self) -> Rule:
        raise NotImplementedError


@description
class SGD(Optimizer):
    """v ← momentum·v − rate·g; then w ← w + v, or with `nesterov`, w ← w + momentum·v − rate·g."""

    learning_rate: Rate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, momentum=number("momentum", self.momentum, 0, 1, "[]"), nesterov=flag("nesterov", self.nesterov))

    def _formula(self) -> Rule:
        if not self.momentum:
            return Rule("sgd")
        return Rule("nesterov" if self.nesterov else "momentum", (self.momentum,))


@description
class Adam(Optimizer):
    """w ← w − rate · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m/(√v + ε), where m and v are moving averages of g and g²."""

    learning_rate: Rate = 1e-3
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(
            self,
            beta_1=number("beta_1", self.beta_1, 0, 1),
            beta_2=number("beta_2", self.beta_2, 0, 1),
            epsilon=number("epsilon", self.epsilon, SMALLEST_EPSILON),
        )

    def _formula(self) -> Rule:
        settings = (1 - self.beta_1, 1 - self.beta_2, self.epsilon)
        return Rule("adam", settings, (self.beta_1, self.beta_2))


@description
class RMSprop(Optimizer):
    """v ← ρ·v + (1 − ρ)·g²; then w ← w − rate · g/√(v + ε)."""

    learning_rate: Rate = 1e-3
    rho: float = 0.9
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, rho=number("rho", self.rho, 0, 1), epsilon=number("epsilon", self.epsilon, SMALLEST_EPSILON))

    def _formula(self) -> Rule:
        return Rule("rmsprop", (1 - self.rho, self.epsilon))


@description
class LBFGS:
    """A quasi-Newton method on the full batch, which remembers its last `history` steps.

    An epoch is an iteration, and a fit ends early once no step lowers the loss.
    """

    history: int = 50
    learning_rate: ClassVar[float] = 0.0  # its line search finds each step's length

    def __post_init__(self) -> None:
        settle(self, history=count("history", self.history))

    def rule(self) -> Rule:
        return Rule("keep")


OptimizerLike: TypeAlias = Optimizer | LBFGS | str
_DEFAULTS: dict[str, Optimizer | LBFGS] = {"sgd": SGD(), "adam": Adam(), "rmsprop": RMSprop(), "lbfgs": LBFGS()}


def checked(optimizer: OptimizerLike) -> Optimizer | LBFGS:
    return (
        optimizer if isinstance(optimizer, Optimizer | LBFGS) else _DEFAULTS[choice("optimizer", optimizer, _DEFAULTS)]
    )
