"""Learning rates that change. Time is counted in steps, one for each batch, from 0."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ._arguments import count, description, number, settle

# A number, or a function from an array of step numbers to an array of rates.
Rate: TypeAlias = float | Callable[[np.ndarray], np.ndarray]


def checked(rate: Rate) -> Rate:
    if not callable(rate):
        return number("learning_rate", rate, 0)
    try:
        rates(rate, 0, 2)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a schedule takes an array of step numbers and gives an array of rates: {error}") from error
    return rate


def rates(rate: Rate, first_step: int, steps: int) -> np.ndarray:
    """The rate of each of these steps, or one rate for all."""
    if not callable(rate):
        return np.array([rate])
    values = np.array(rate(np.arange(first_step, first_step + steps)), np.float64, ndmin=1)
    if values.shape not in ((1,), (steps,)) or not (np.isfinite(values).all() and values.min() >= 0):
        raise ValueError(f"the schedule {rate!r} must give one finite rate of 0 or more for each step")
    return values


def length(rate: Rate) -> float:
    """The steps after which a schedule has run its course."""
    return getattr(rate, "length", math.inf) if callable(rate) else 0


@description
class ExponentialDecay:
    """`rate` × `factor` ** (step / `steps`)."""

    rate: float
    steps: int
    factor: float

    def __post_init__(self) -> None:
        settle(
            self,
            rate=number("rate", self.rate, 0),
            steps=count("steps", self.steps),
            factor=number("factor", self.factor, 0, 1, "(]"),
        )

    def __call__(self, step: np.ndarray) -> np.ndarray:
        return self.rate * self.factor ** (step / self.steps)


class StepDecay(ExponentialDecay):
    """`rate`, multiplied by `factor` after every `steps` steps."""

    def __call__(self, step: np.ndarray) -> np.ndarray:
        return self.rate * self.factor ** (step // self.steps)


@description
class CosineDecay:
    """Half a cosine from `rate` down to `final` over `steps` steps, and `final` after."""

    rate: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        settle(
            self,
            rate=number("rate", self.rate, 0),
            steps=count("steps", self.steps),
            final=number("final", self.final, 0),
        )

    @property
    def length(self) -> float:
        return self.steps

    def __call__(self, step: np.ndarray) -> np.ndarray:
        remaining = (1 + np.cos(np.pi * np.minimum(step / self.steps, 1))) / 2
        return self.final + (self.rate - self.final) * remaining


@description
class WarmUp:
    """Rises in a line to the start of `rate` over `steps` steps. `rate` may be a schedule, which then begins."""

    rate: Rate
    steps: int

    def __post_init__(self) -> None:
        settle(self, rate=checked(self.rate), steps=count("steps", self.steps))

    @property
    def length(self) -> float:
        return self.steps + length(self.rate)

    def __call__(self, step: np.ndarray) -> np.ndarray:
        target = self.rate(np.maximum(step - self.steps, 0)) if callable(self.rate) else self.rate
        return target * np.minimum((step + 1) / self.steps, 1)
