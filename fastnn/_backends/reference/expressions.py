"""An expression on whole arrays: its value, and its gradient by `z` or `output`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn_kernels.expressions.expression import Expression

Array = np.ndarray

# The slopes by each operand, from the result and the operands. The value is NumPy's function of the same name.
SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "negative": lambda r, x: (-1,),
    "absolute": lambda r, x: (np.sign(x),),
    "sign": lambda r, x: (0,),
    "sqrt": lambda r, x: (0.5 / r,),
    "exp": lambda r, x: (r,),
    "expm1": lambda r, x: (np.exp(x),),
    "log": lambda r, x: (1 / x,),
    "log1p": lambda r, x: (1 / (1 + x),),
    "tanh": lambda r, x: (np.cosh(x) ** -2,),
    "sin": lambda r, x: (np.cos(x),),
    "cos": lambda r, x: (-np.sin(x),),
    "add": lambda r, x, y: (1, 1),
    "subtract": lambda r, x, y: (1, -1),
    "multiply": lambda r, x, y: (y, x),
    "divide": lambda r, x, y: (1 / y, -r / y),
    "power": lambda r, x, y: (np.where(y == 0, 0, y * x ** (y - 1)), np.where(r == 0, 0, r * np.log(x))),
    "minimum": lambda r, x, y: (np.heaviside(y - x, 0.5), np.heaviside(x - y, 0.5)),
    "maximum": lambda r, x, y: (np.heaviside(x - y, 0.5), np.heaviside(y - x, 0.5)),
    "logaddexp": lambda r, x, y: (np.exp(x - r), np.exp(y - r)),
    **dict.fromkeys(["less", "less_equal", "equal"], lambda r, x, y: (0, 0)),
    "where": lambda r, c, x, y: (0, c != 0, c == 0),
    "sum": lambda r, x: (np.ones_like(x),),
    "mean": lambda r, x: (np.ones_like(x) / x.shape[1],),
    "max": lambda r, x: (np.arange(x.shape[1]) == x.argmax(1)[:, None],),
}


@np.errstate(all="ignore")
def evaluate(expression: Expression, x: Array, y: Array | None = None) -> tuple[Array, Array]:
    values: list[Array] = []
    for name, operands, settings in expression.steps:
        given = [values[operand] for operand in operands]
        if name == "constant":
            value: Any = np.tile(settings, (len(x), 1))
        elif name == "columns":
            value = given[0][:, settings]
        elif name in ("sum", "mean", "max"):
            value = getattr(given[0], name)(1, keepdims=True)
        else:
            value = getattr(np, name)(*given) if given else y if name == "y" else x
        values.append(value.astype(x.dtype, copy=False))

    gradients, total = [*map(np.zeros_like, values[:-1]), np.ones_like(values[-1])], np.zeros_like(x)
    for index, (name, operands, settings) in reversed(list(enumerate(expression.steps))):
        delta = gradients[index]
        if name in ("z", "output"):
            total += delta
        elif name == "columns":
            gradients[operands[0]][:, settings] += delta
        elif operands:
            slopes = SLOPES[name](values[index], *(values[operand] for operand in operands))
            for operand, slope in zip(operands, slopes, strict=True):
                part = np.where((delta == 0) | (slope == 0), 0, delta * slope)  # 0 absorbs a NaN or an infinity
                gradients[operand] += part.sum(1, keepdims=True) if values[operand].shape[1] == 1 else part
    return values[-1], total
