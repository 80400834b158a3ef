"""From a NumPy function to its expression: it is called once, on arguments that record what is done to them."""

import functools
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .expression import ELEMENTWISE, MOST_STEPS, Expression

MOST_RECORDED = 8 * MOST_STEPS  # with those that the result turns out not to need
MOST_MULTIPLIED_POWER = 64
ALLOWED = (
    "arithmetic, powers, comparisons, and NumPy's where, clip, minimum, maximum, abs, sign, sqrt, square, exp, expm1, "
    "log, log1p, logaddexp, tanh, sin and cos"
)


class UntraceableError(TypeError):
    pass


def traced(function: Callable[..., Any], *, is_loss: bool) -> Expression:
    lines: dict[str, int] = {}
    arguments = [Traced(lines, 2, name) for name in (("output", "y") if is_loss else ("z",))]
    learned = arguments[0].index
    try:
        result = function(*arguments)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        usual = "function(output, y)" if is_loss else "function(z)"
        advice = "" if isinstance(error, UntraceableError) else f". It is called as {usual}, and may use {ALLOWED}"
        raise TypeError(f"cannot trace {getattr(function, '__name__', function)!s:.60}: {error}{advice}") from error
    if not isinstance(result, Traced):
        raise TypeError(f"the function must return an array that it computes from its arguments, not {result!r:.60}")
    if is_loss and result.ndim == 2:
        result = result.mean(axis=1)
    return Expression(_needed(list(lines), result.index, learned), is_loss)


def _needed(lines: list[str], result: int, learned: int) -> tuple[str, ...]:
    """The lines that the result depends on, numbered anew."""
    needed, split = {result}, [line.split(" ") for line in lines]
    counts = [ELEMENTWISE.get(name, int(name != "constant" and bool(words))) for name, *words in split]
    for index in reversed(range(result + 1)):
        needed.update(map(int, split[index][1 : 1 + counts[index]]) if index in needed else ())
    if learned not in needed:
        raise ValueError(f"the function's result does not depend on {lines[learned]}, so nothing could be learned")
    numbers = {str(old): str(new) for new, old in enumerate(sorted(needed))}
    return tuple(
        " ".join(numbers[word] if 0 < place <= counts[index] else word for place, word in enumerate(split[index]))
        for index in sorted(needed)
    )


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(message)

    return refuse


class Traced(NDArrayOperatorsMixin):
    """An array of shape (rows,) or (rows, columns), or a constant, which has `ndim` 0 whatever its columns."""

    def __init__(self, lines: dict[str, int], ndim: int, name: str, *words: Any, boolean: bool = False) -> None:
        self._lines, self.ndim, self.boolean = lines, ndim, boolean
        self.index = lines.setdefault(" ".join([name, *map(str, words)]), len(lines))
        self.is_viewed = False  # whether NumPy would share its memory with another array
        self.by_column = name == "constant" and len(words) > 1
        if len(lines) > MOST_RECORDED:
            raise UntraceableError(f"it has more than {MOST_STEPS} distinct operations, which is the limit")

    __bool__ = _refuse(
        "it has a Python if, and, or, min or max on a value. Write np.where, &, |, np.minimum or np.maximum"
    )
    __float__ = __int__ = __index__ = _refuse("it needs one number, as math.exp does. Write np.exp, and so on")
    __array__ = _refuse("it makes a new array from its argument. Work on the argument itself")
    __setitem__ = _refuse("it assigns to part of an array. Write np.where(condition, new, old)")
    __len__ = __iter__ = _refuse(
        "it reads the size of an array or loops over it. Write the sizes as numbers, or use mean(axis=1)"
    )
    shape = size = property(__len__)
    T = property(_refuse("it transposes an array. Take each column as output[:, 0], output[:, 1] and so on"))

    def _step(self, name: str, *operands: Any, boolean: bool = False) -> "Traced":
        parts = [self._wrapped(operand) for operand in operands]
        dimensions = {2 if part.by_column else part.ndim for part in parts} - {0}
        if len(dimensions) > 1:
            raise UntraceableError("it combines shapes (rows,) and (rows, columns). Write [:, None] after the first")
        return Traced(self._lines, max(dimensions), name, *(part.index for part in parts), boolean=boolean)

    def _wrapped(self, operand: Any) -> "Traced":
        if isinstance(operand, Traced):
            return operand
        values = np.asarray(operand)
        if values.dtype.kind not in "biuf" or not values.size or np.isnan(values).any():
            raise UntraceableError(f"{operand!r:.40} is not a real number")
        if values.size > 1 and (values.shape[:-1] not in ((), (1,)) or "z" in self._lines):
            raise UntraceableError("a constant must be one number; or, in a loss, one number for each column")
        return Traced(self._lines, 0, "constant", *values.astype(float).ravel().tolist(), boolean=values.dtype == bool)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options or not (name in ELEMENTWISE or name in _COMPOSED):
            raise UntraceableError(
                f"{name}{'' if method == '__call__' else '.' + method} is not supported. Use {ALLOWED}"
            )
        logical = all(self._wrapped(x).boolean if isinstance(x, Traced | bool | np.bool_) else False for x in operands)
        if name in ("bitwise_and", "bitwise_or", "invert") and not logical:
            raise UntraceableError("&, | and ~ are for comparisons, each in its own brackets")
        if name == "add" and logical:  # as NumPy has it
            name = "bitwise_or"
        if out and getattr(out[0], "is_viewed", True):
            raise UntraceableError("it changes a constant, or an array that shares columns, in place. Write x = x + y")
        if name == "power" and isinstance(operands[1], Real):
            result = self._power(operands[0], float(operands[1]))
        elif name in _COMPOSED:
            result = _COMPOSED[name](self._step, *operands)
        else:
            result = self._step(name, *operands)
        result.boolean = name in _LOGICAL or (logical and name in ("multiply", "minimum", "maximum"))
        if out:  # such as z += 1
            vars(out[0]).update(vars(result))
        return out[0] if out else result

    def _power(self, base: "Traced", exponent: float) -> "Traced":
        if exponent == 0.5:
            return self._step("sqrt", base)
        if not (exponent.is_integer() and 0 < abs(exponent) <= MOST_MULTIPLIED_POWER):
            return self._step("power", base, exponent)
        result = Traced.copy(base)
        for bit in f"{int(abs(exponent)):b}"[1:]:
            result = self._step("multiply", result, result)
            result = self._step("multiply", result, base) if bit == "1" else result
        return result if exponent > 0 else self._step("divide", 1, result)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name == "where" and len(arguments) == 3:
            return self._step("where", *arguments, boolean=all(self._wrapped(x).boolean for x in arguments[1:]))
        if name in ("zeros_like", "ones_like"):
            return self._step("where", self, *[float(name == "ones_like")] * 2, boolean=self.boolean and not options)
        if name in ("clip", "sum", "mean", "max", "min", "copy") and arguments[0] is self:
            return getattr(self, name)(*arguments[1:], **{key.removeprefix("a_"): x for key, x in options.items()})
        raise UntraceableError(f"np.{name} is not supported. Use {ALLOWED}")

    def copy(self) -> "Traced":
        other = object.__new__(Traced)
        vars(other).update(vars(self), is_viewed=False)
        return other

    def astype(self, dtype: Any) -> "Traced":
        if not (np.dtype(dtype).kind == "f" or self.boolean):
            raise UntraceableError("it converts to integers, which have no gradient")
        other = self.copy()
        other.boolean = np.dtype(dtype).kind == "b"
        return other

    def clip(self, min: Any = None, max: Any = None) -> "Traced":  # noqa: A002 (NumPy's names)
        raised = self if min is None else self._step("maximum", self, min)
        return raised if max is None else self._step("minimum", raised, max)

    def _reduced(self, name: str, axis: int | None = None, *, keepdims: bool = False) -> "Traced":
        if "z" in self._lines:
            raise UntraceableError("an activation sees one element at a time, so it cannot sum or compare across a row")
        if self.ndim != 2 or axis not in (1, -1):
            raise UntraceableError(
                f"a loss returns a value for each row, so write {name}(axis=1) on a table, or no {name}"
            )
        return Traced(self._lines, 1 + keepdims, name, self.index)

    sum = functools.partialmethod(_reduced, "sum")
    mean = functools.partialmethod(_reduced, "mean")
    max = functools.partialmethod(_reduced, "max")

    def min(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims=keepdims)

    def __getitem__(self, key: Any) -> "Traced":
        rows, columns, *more = key if isinstance(key, tuple) and len(key) > 1 else (None, None)
        if "z" not in self._lines and not more and (rows is ... or (isinstance(rows, slice) and rows == slice(None))):
            if self.ndim == 1 and columns is None:
                other = self.copy()
                other.ndim, other.is_viewed, self.is_viewed = 2, True, True
                return other
            if self.ndim == 2 and isinstance(columns, Integral | slice):
                one = not isinstance(columns, slice)
                part = columns if isinstance(columns, slice) else slice(int(columns), int(columns) + 1 or None)
                cut = part.start, part.stop, part.step
                other = Traced(self._lines, 2 - one, "columns", self.index, *cut, boolean=self.boolean)
                other.is_viewed = self.is_viewed = True
                return other
        raise UntraceableError(
            "only a loss takes an index, and only by fixed columns, such as output[:, 0] or y[:, 1:3]"
        )


# In terms of the steps, where `step(name, ...)` records one.
_COMPOSED: dict[str, Callable[..., Traced]] = {
    "positive": lambda step, x: x.copy(),
    "square": lambda step, x: step("multiply", x, x),
    "reciprocal": lambda step, x: step("divide", 1, x),
    "fabs": lambda step, x: step("absolute", x),
    "clip": lambda step, x, low, high: step("minimum", step("maximum", x, low), high),
    "greater": lambda step, x, y: step("less", y, x),
    "greater_equal": lambda step, x, y: step("less_equal", y, x),
    "not_equal": lambda step, x, y: step("equal", step("equal", x, y), 0),
    **dict.fromkeys(["logical_not", "invert"], lambda step, x: step("equal", x, 0)),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda step, x, y: step("where", x, y != 0, 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda step, x, y: step("where", x, 1, y != 0)),
}
_LOGICAL = {
    "less",
    "less_equal",
    "equal",
    "greater",
    "greater_equal",
    "not_equal",
    "invert",
    "bitwise_and",
    "bitwise_or",
}
_LOGICAL |= {"logical_not", "logical_and", "logical_or"}
