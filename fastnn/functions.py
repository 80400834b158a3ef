"""Users' own activations and losses, as data."""

import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any

from fastnn_kernels.expressions.expression import Expression
from fastnn_kernels.expressions.tracing import traced

from ._arguments import description, settle

_expression = functools.lru_cache(Expression)


@description
class Function:
    """What a layer or a trainer keeps of a NumPy function: the steps that one call of it took."""

    steps: tuple[str, ...]
    name: str = field(default="function", compare=False)

    def __post_init__(self) -> None:
        settle(self, steps=tuple(self.steps), name=str(self.name)[:60])
        self.expression  # noqa: B018 (which checks the steps and their limits)

    @property
    def expression(self) -> Expression:
        return _expression(self.steps, "output" in self.steps)

    @property
    def tells_columns_apart(self) -> bool:
        steps = self.expression.steps
        return any(name == "columns" or (name == "constant" and len(settings) > 1) for name, _, settings in steps)

    def __repr__(self) -> str:
        return f"Function({self.name!r})"


def as_function(given: Function | Callable[..., Any], *, is_loss: bool) -> Function:
    if isinstance(given, type):
        raise TypeError(f"{given.__name__} is a class; call it, as in {given.__name__}()")
    if not isinstance(given, Function):
        return Function(traced(given, is_loss=is_loss).text, getattr(given, "__name__", "function"))
    if given.expression.is_loss != is_loss:
        raise TypeError(f"{given!r} is not {'a loss' if is_loss else 'an activation'}")
    return given
